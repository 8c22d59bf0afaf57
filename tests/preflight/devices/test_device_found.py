from types import SimpleNamespace

import psutil
import pytest

from rankrun_preflight.memory import device_found

GIB = 1 << 30
PCI = "sys/bus/pci/devices/0000:00:04.0"


@pytest.fixture
def found(tmp_path, monkeypatch, nvml):
    """(kind, usable GiB, most GiB) on a host of 64 GiB whose file system holds just these files."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))

    def find(files=(), ranks=1, **environ):
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        device = device_found(environ, ranks, tmp_path)
        return device and (device.kind, device.usable_bytes / GIB, device.most_bytes / GIB)

    return find


def test_ranks_share_the_host_and_swap_only_lifts_the_refusal(found):
    assert found(ranks=4) == ("cpu", 16, 16)
    assert found({"proc/meminfo": f"SwapTotal: {8 << 20} kB"}, ranks=4) == ("cpu", 16, 18)


@pytest.mark.parametrize(
    ("group", "limits", "gib"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 8 * GIB}, 8),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": GIB}, 64),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 4 * GIB}, 4),
        ("4:cpu,memory:/job", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_control_groups_cap_the_host(group, limits, gib, found):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    assert found({"proc/self/cgroup": f"2:pids:/\n{group}", **files}) == ("cpu", gib, gib)


@pytest.mark.parametrize("node", ["nvidia0", "neuron0", "accel0", "kfd"])
def test_an_unreadable_accelerator_is_not_judged_as_a_cpu(node, found):
    assert found({f"dev/{node}": ""}) is None


def test_a_tpu_on_the_bus_counts_but_a_google_network_card_does_not(found):
    assert found({f"{PCI}/vendor": "0x1ae0", f"{PCI}/device": "0x0042"}) == ("cpu", 64, 64)
    assert found({f"{PCI}/device": "0x006f"}) == ("tpu", 31.25, 32)


@pytest.mark.parametrize("mask", ["", "-1"])
def test_hiding_every_gpu_means_the_cpu(mask, found, nvml):
    nvml.add(80)
    assert found({"dev/nvidia0": ""}, CUDA_VISIBLE_DEVICES=mask) == ("cpu", 64, 64)


def test_memory_in_use_warns_but_does_not_refuse(found, nvml):
    nvml.add(80)
    nvml.add(80, used_gib=30)
    assert found(ranks=2) == ("gpu", 50, 80)
    assert found(ranks=4) == ("gpu", 25, 80)


def test_a_small_card_refuses_only_if_a_rank_must_use_it(found, nvml):
    nvml.add(4)
    nvml.add(80)
    assert found(ranks=1) == ("gpu", 4, 80)
    assert found(ranks=2) == ("gpu", 4, 4)
    assert found(CUDA_VISIBLE_DEVICES="1") == ("gpu", 4, 80)
    assert found(CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == ("gpu", 4, 4)


def test_a_rank_may_have_both_cores_of_an_old_tpu_chip(found):
    assert found({f"{PCI}/vendor": "0x1ae0", f"{PCI}/device": "0x0027"})[::2] == ("tpu", 32)


def test_a_job_told_to_use_the_cpu_is_judged_by_the_host(found):
    tpu = {f"{PCI}/vendor": "0x1ae0", f"{PCI}/device": "0x006f"}
    assert found(tpu, JAX_PLATFORMS="cpu") == found(tpu, PJRT_DEVICE="CPU") == ("cpu", 64, 64)


@pytest.mark.parametrize(
    ("family", "size", "usable", "most"),
    [("Trn1", "", 16, 16), ("Trn2", "", 24, 24), ("Trn2", "1", 12, 24), ("Trn3", "2", 36, 36)],
)
def test_a_neuron_core(family, size, usable, most, found):
    files = {"sys/devices/virtual/neuron_device/neuron0/info/architecture/instance_type": family}
    assert found(files, NEURON_LOGICAL_NC_CONFIG=size) == ("neuron", usable, most)


def test_a_card_that_does_not_tell_its_memory_is_not_judged(found, nvml):
    nvml.add(80)
    nvml.failing, nvml.code = "nvmlDeviceGetMemoryInfo", 3
    assert found() is None
