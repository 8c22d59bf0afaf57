"""The check on hosts with NVIDIA GPUs, and on hosts with none."""

import threading

import pytest

from rankrun_preflight.hardware import nvidia
from rankrun_preflight.hardware.inventory import has_new_holder, take_inventory

MASK = "CUDA_VISIBLE_DEVICES"
EXCLUSIVE, PROHIBITED = 3, 2


@pytest.fixture
def cards(host, nvml):
    def add(count, **details):
        host.write("dev/nvidia0")
        for _ in range(count):
            nvml.add(80, name="NVIDIA H100 80GB HBM3", **details)

    return add


def test_a_rank_for_each_gpu_passes(host, cards):
    cards(8)
    assert host.findings(8, "torch") == host.findings(1, "jax", drives_many=True) == {}
    assert (host.result.status, host.result.note) == ("pass", "8 x H100")


@pytest.mark.parametrize(
    ("name", "short"),
    [("NVIDIA A100-SXM4-80GB", "A100"), ("Tesla T4", "T4"), ("NVIDIA GeForce RTX 4090", "RTX 4090")],
)
def test_gpu_names(name, short, host, nvml):
    nvml.add(16, name=name)
    assert host.inventory().family == short


def test_only_nccl_cannot_share_a_gpu(host, cards):
    cards(2)
    assert host.findings(4, "torch") == {"too-many-ranks": "error"}
    assert "--nproc-per-node 2" in host.text
    for runtime, needs in (("torch", False), ("jax", True), ("none", True)):
        assert host.findings(4, runtime, needs_device=needs) == {"too-many-ranks": "warning"}
    assert host.findings(4, "torch", {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}) == {}
    assert host.findings(4, "torch", needs_device=False, may_use_device=False) == {}


def test_mig_instances_leave_the_count_in_doubt(host, cards):
    cards(1, mig_gib=[10, 10])
    assert host.findings(2, "torch") == {"too-many-ranks": "warning"}
    assert host.findings(1, "torch", {MASK: "MIG-01"}) == {}
    assert host.findings(1, "torch", {MASK: "MIG-GPU-0abc/1/0"}) == {}
    assert host.result.status == "unchecked"


def test_idle_gpus(host, cards):
    cards(8)
    assert host.findings(2, "torch") == {"devices-idle": "warning"}
    assert host.findings(3, "jax", drives_many=True) == {"devices-idle": "warning"}
    assert "2 of 8 GPUs" in host.text
    assert host.findings(2, "jax", drives_many=True) == host.findings(2, "torch", {MASK: "4,5"}) == {}
    assert host.findings(2, "none") == host.findings(1, "torch", needs_device=False) == {}


def test_gpus_that_others_use_are_neither_idle_nor_our_concern(host, cards):
    cards(2)
    cards(2, used_gib=70, pids=[77], mode=EXCLUSIVE)
    assert host.findings(2, "torch") == {}


@pytest.mark.parametrize(
    ("mask", "nproc", "expected"),
    [
        ("1,0", 2, {}),
        ("0,1,", 2, {}),
        ("0,-1", 1, {}),
        ("GPU-1ABC", 1, {}),
        ("0,1,2,3", 2, {"device-mask-invalid": "warning"}),
        ("0,1,2,3", 4, {"device-mask-invalid": "warning", "too-many-ranks": "error"}),
        ("0,0", 2, {"device-mask-invalid": "error"}),
        ("5", 1, {"device-mask-invalid": "error"}),
        ("GPU-feed", 1, {"device-mask-invalid": "error"}),
        ('"0,1"', 2, {"device-mask-invalid": "error"}),
        ("", 2, {"device-missing": "error"}),
    ],
)
def test_masks(mask, nproc, expected, host, cards):
    cards(2)
    assert host.findings(nproc, "torch", {MASK: mask}) == expected
    assert not expected or MASK in host.text


@pytest.mark.parametrize("mask", ["", "-1", "NoDevFiles"])
def test_an_empty_mask_is_a_cpu_job(mask, host, cards):
    cards(2)
    assert host.inventory(**{MASK: mask}).kind == "cpu"
    assert host.findings(4, "torch", {MASK: mask}, needs_device=False) == {}
    assert host.findings(4, "jax", {MASK: mask}) == {}


def test_a_busy_gpu_warns_and_names_its_holder(host, cards):
    cards(1, used_gib=70, pids=[77])
    host.process(77, "/usr/bin/python3 serve.py --token hunter2hunter2", "/dev/nvidia0")
    assert host.findings(1, "torch") == {"device-memory-low": "warning"}
    assert "10.0 GiB free of 80.0 GiB" in host.text
    assert "GPU 0: pid 77 of root: python3 serve.py --token <secret" in host.text
    assert "hunter2" not in host.text


def test_a_process_with_little_memory_is_no_finding(host, cards):
    cards(1, used_gib=2, pids=[77])
    assert host.findings(1, "torch") == {}


def test_a_pid_of_the_host_is_not_blamed_on_another_process_in_the_container(host, cards):
    cards(1, used_gib=70, pids=[77])
    host.process(77, "bash", "/dev/pts/0")
    host.findings(1, "torch")
    assert "pid 77 (not visible from here)" in host.text
    host.link("proc/self/ns/pid", "pid:[4026531836]")
    host.findings(1, "torch")
    assert "pid 77 of root: bash" in host.text


def test_many_holders_fit_a_screen(host, cards):
    cards(8, used_gib=70, pids=range(100, 200))
    host.findings(8, "torch")
    assert len(host.text.splitlines()) < 12


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python other.py", {"device-held": "error"}),
        ("nvidia-cuda-mps-server", {}),
        (None, {"device-held": "warning"}),
    ],
)
def test_exclusive_mode(command, expected, host, cards):
    cards(1, mode=EXCLUSIVE, pids=[77])
    cards(1, mode=EXCLUSIVE)
    if command:
        host.process(77, command, "/dev/nvidiactl")
    assert host.findings(2, "torch") == expected
    assert "error" not in host.findings(1, "torch").values()


def test_a_prohibited_gpu(host, cards):
    cards(1)
    cards(1, mode=PROHIBITED)
    assert host.findings(2, "torch") == {"gpu-prohibited": "error"}
    assert host.findings(1, "torch") == {}


def test_a_lost_gpu_keeps_its_number(host, cards):
    cards(1)
    cards(1, lost=True)
    cards(1)
    assert host.findings(3, "torch") == {"gpu-lost": "error"}
    assert "lost GPU 1" in host.text
    assert host.findings(2, "torch")["gpu-lost"] == "warning"
    assert host.findings(2, "torch", {MASK: "0,2"}) == {}


def test_a_driver_mismatch_stops_only_nccl_for_sure(host, cards, nvml):
    cards(2)
    nvml.failing, nvml.code = "nvmlInit", 18
    assert host.findings(2, "torch") == {"driver-mismatch": "error"}
    assert host.findings(1, "torch") == {"driver-mismatch": "warning"}
    assert host.findings(2, "torch", {"LD_LIBRARY_PATH": "/compat"}) == {"driver-mismatch": "warning"}
    assert host.findings(2, "torch", may_use_device=False) == {}


def test_a_cuda_image_on_a_cpu_host_is_a_cpu_host_but_nodes_make_it_unread(host, nvml):
    nvml.failing, nvml.code = "nvmlInit", 9
    assert host.inventory().kind == "cpu"
    host.write("dev/nvidia0")
    assert host.findings(2, "torch") == {}
    assert host.result.status == "unchecked"
    assert "NVML" in host.result.note


def test_a_hung_driver_is_abandoned(host, cards, nvml, monkeypatch):
    cards(1)
    release = threading.Event()
    nvml.nvmlInit = release.wait
    monkeypatch.setattr(nvidia, "DEADLINE", 0.01)
    try:
        assert "did not answer" in host.inventory().unread
    finally:
        release.set()


def test_a_fault_of_our_own_is_only_a_reason(host, nvml):
    nvml.nvmlInit = lambda: 1 / 0
    assert "ZeroDivisionError" in take_inventory({}, host.root).unread


@pytest.mark.parametrize(
    ("runtime", "environ", "expected"),
    [
        ("torch", {}, {"device-missing": "error"}),
        ("jax", {}, {}),
        ("jax", {"JAX_PLATFORMS": "cuda,cpu"}, {}),
        ("jax", {"JAX_PLATFORMS": "tpu"}, {"device-missing": "error"}),
        ("xla", {}, {}),
        ("xla", {"PJRT_DEVICE": "TPU"}, {"device-missing": "error"}),
        ("neuron", {"PJRT_DEVICE": "NEURON"}, {"device-missing": "error"}),
        ("neuron", {}, {"device-missing": "warning"}),
        ("none", {}, {}),
    ],
)
def test_no_device_stops_only_what_cannot_fall_back(runtime, environ, expected, host):
    assert host.findings(2, runtime, environ) == expected
    assert host.findings(2, runtime, environ, needs_device=False) == {}


@pytest.mark.parametrize("node", ["kfd", "accel/accel0", "davinci0", "nvhost-gpu"])
def test_other_vendors_devices_are_unchecked_not_missing(node, host):
    host.write(f"dev/{node}")
    assert (host.findings(8, "torch"), host.result.status) == ({}, "unchecked")
    assert (host.findings(8, "torch", may_use_device=False), host.result.status) == ({}, "pass")


@pytest.mark.parametrize(
    ("code", "count", "expected"), [(999, 3, {"gpu-lost": "error"}), (4, 2, {"too-many-ranks": "error"})]
)
def test_a_gpu_without_a_handle_does_not_hide_the_others(host, cards, nvml, code, count, expected):
    cards(3)
    nvml.nvmlDeviceGetHandleByIndex = lambda index: nvml.cards[index] if index != 1 else nvml._fail()
    nvml.code = code
    assert (host.inventory().count, host.findings(3, "torch")) == (count, expected)


@pytest.mark.parametrize(("command", "is_held"), [("python probe", True), ("nvidia-cuda-mps-server", False)])
def test_the_server_of_mps_stays_after_a_probe_and_holds_nothing_back(host, cards, command, is_held):
    cards(1, mode=EXCLUSIVE, pids=(pids := []))
    before = host.inventory()
    pids.append(77)
    host.process(77, command, "/dev/nvidiactl")
    assert has_new_holder(before, {}, host.root) == is_held
