"""The faults that GPUs and InfiniBand ports report."""

import pytest

from harness.hardware import write_port
from rankrun_preflight.codes import CODES
from rankrun_preflight.devices import HARDWARE_FAULTS

DOWN, INIT = "1: DOWN", "2: INIT"


def codes(host, nproc=1, environ=(), **fields):
    findings = host.findings(nproc, "torch", environ, **fields)
    assert set(findings.values()) <= {"warning"}
    return sorted(findings.keys() - {"devices-idle"})


@pytest.mark.parametrize(
    ("answers", "code", "text"),
    [
        ({"TotalEccErrors": 1}, "gpu-ecc-errors", "GPU 1 had 1 uncorrectable ECC error since"),
        ({"RemappedRows": (0, 1, 1, 0)}, "gpu-remap-pending", "faulty memory of GPU 1"),
        ({"RetiredPagesPendingStatus": 1}, "gpu-remap-pending", "faulty memory of GPU 1"),
        ({"RemappedRows": (0, 9, 0, 1)}, "gpu-remap-failed", "GPU 1 could not replace"),
        ({"CurrentClocksEventReasons": 0x48}, "gpu-throttled", "GPU 1, because of overheating"),
        ({"CurrentClocksThrottleReasons": 0x88}, "gpu-throttled", "the power supply"),
        ({"CurrentClocksEventReasons": [0x08, 0x08]}, "gpu-throttled", "heat or power draw"),
    ],
)
def test_a_faulty_gpu_is_named(answers, code, text, host, nvml):
    nvml.add(80)
    nvml.add(80, **answers)
    assert codes(host, 2) == [code]
    assert text in host.text
    assert code in HARDWARE_FAULTS


@pytest.mark.parametrize(
    "answers",
    [
        {},
        {"TotalEccErrors": 0, "RemappedRows": (3, 2, 0, 0), "RetiredPagesPendingStatus": 0},
        {"CurrentClocksEventReasons": 0x01 | 0x02 | 0x04 | 0x10 | 0x20 | 0x100},
        {"CurrentClocksEventReasons": [0x08, 0x01]},
    ],
    ids=["an old binding", "repaired", "idle, capped or set to lower clocks", "changing its clocks"],
)
def test_a_healthy_gpu_passes(answers, host, nvml):
    nvml.add(80, **answers)
    assert (codes(host), host.result.status) == ([], "pass")


def test_only_the_gpus_that_the_job_would_use_count(host, nvml):
    nvml.add(80)
    nvml.add(80, TotalEccErrors=4)
    assert codes(host) == codes(host, environ={"CUDA_VISIBLE_DEVICES": "0"}, checks_host=True) == []
    assert codes(host, 2, may_use_device=False) == []
    assert codes(host, checks_host=True) == ["gpu-ecc-errors"]
    assert codes(host, environ={"CUDA_VISIBLE_DEVICES": "1"}) == ["gpu-ecc-errors"]
    assert "GPU 1 had" in host.text


def test_a_mig_instance_has_the_faults_of_its_card(host, nvml):
    nvml.add(80, mig_gib=[10], CurrentClocksEventReasons=0x48)
    assert codes(host) == ["gpu-throttled"]


def test_the_hardware_faults_are_registered_codes():
    assert CODES.keys() >= HARDWARE_FAULTS


@pytest.mark.parametrize(
    ("port", "variables", "expected"),
    [
        ({"state": DOWN, "received": 9}, {}, ["infiniband-down"]),
        ({"state": DOWN, "received": 9, "link_layer": "Ethernet"}, {}, ["infiniband-down"]),
        ({"state": INIT}, {}, ["infiniband-inactive"]),
        ({"state": DOWN}, {"NCCL_IB_HCA": "mlx5_0,mlx5_1"}, ["infiniband-inactive"]),
        ({"state": DOWN, "link_layer": "Ethernet"}, {"NCCL_IB_HCA": "=mlx5_1:1"}, ["infiniband-inactive"]),
        ({"state": DOWN}, {"NCCL_IB_HCA": "^mlx5_0"}, ["infiniband-inactive"]),
        ({"received": 9}, {}, []),
        ({"state": DOWN}, {}, []),
        ({"state": DOWN}, {"NCCL_IB_HCA": "mlx5"}, []),
        ({"state": DOWN, "link_layer": "Ethernet"}, {"NCCL_IB_HCA": "^mlx5_0"}, []),
        ({"state": DOWN, "received": 9}, {"NCCL_IB_HCA": "^=mlx5_1"}, []),
        ({"state": DOWN, "received": 9}, {"NCCL_IB_HCA": "mlx5_0:1"}, []),
        ({"state": DOWN, "received": 9}, {"NCCL_IB_DISABLE": "1"}, []),
    ],
)
def test_a_port_beside_an_active_one(port, variables, expected, host, nvml):
    nvml.add(80)
    write_port(host.root, "mlx5_0:1")
    write_port(host.root, "mlx5_1:1", **port)
    assert codes(host, environ=variables, nnodes=2) == expected
    assert ("port mlx5_1:1 has" in host.text) == bool(expected)


def test_naming_an_adapter_does_not_name_its_uncabled_second_port(host, nvml):
    nvml.add(80)
    write_port(host.root, "mlx4_0:1")
    write_port(host.root, "mlx4_0:2", DOWN)
    assert codes(host, environ={"NCCL_IB_HCA": "mlx4_0"}, nnodes=2) == []


def test_ports_matter_only_to_gpus_on_several_hosts_or_to_a_check_of_the_host(host, nvml):
    write_port(host.root, state=DOWN)
    assert codes(host, nnodes=2, needs_device=False) == []
    nvml.add(80)
    assert codes(host) == []
    assert codes(host, nnodes=2) == codes(host, checks_host=True) == ["infiniband-inactive"]
    assert "state DOWN, physical state Polling" in host.text


@pytest.mark.parametrize(
    ("port_list", "allowed"),
    [
        ("", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("=mlx5_1", "mlx5_1:1 mlx5_1:2"),
        ("=mlx5_1:2,mlx5_10:1:0,", "mlx5_1:2 mlx5_10:1"),
        ("^mlx5_1", ""),
        ("^=mlx5_1", "mlx5_10:1"),
    ],
)
def test_the_list_of_ports_is_read_as_nccl_does(port_list, allowed, host):
    for name in ("mlx5_1:1", "mlx5_1:2", "mlx5_10:1"):
        write_port(host.root, name)
    ports = host.inventory(NCCL_IB_HCA=port_list).ports
    assert [port.name for port in ports if port.is_allowed] == allowed.split()
