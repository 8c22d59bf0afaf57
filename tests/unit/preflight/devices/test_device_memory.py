from types import SimpleNamespace

import psutil
import pytest

from rankrun.checks.memory import forced_device
from rankrun.runtimes import forces_cpu
from rankrun.runtimes.base import NodeContext
from rankrun_preflight.memory.check import assess_request
from rankrun_preflight.memory.device import detect_device, device_named
from rankrun_preflight.memory.models import Model
from rankrun_preflight.memory.reading import Reading
from rankrun_preflight.memory.request import MemoryRequest, ScriptContext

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
        device = detect_device(environ, ranks, tmp_path, forces_cpu=forces_cpu(environ))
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


def test_memory_in_use_refuses_only_if_a_rank_must_use_that_gpu(found, nvml):
    nvml.add(80)
    nvml.add(80, used_gib=30)
    assert found(ranks=1) == ("gpu", 50, 80)
    assert found(ranks=2) == ("gpu", 50, 50)
    assert found(ranks=4) == ("gpu", 25, 50)
    assert found(CUDA_VISIBLE_DEVICES="1") == ("gpu", 50, 50)
    assert found(ranks=2, CUDA_VISIBLE_DEVICES="0") == ("gpu", 40, 80)


def test_a_busy_mig_instance_only_warns(found, nvml):
    nvml.add(80, mig_gib=(40, 40))
    nvml.cards[0].slots[0].free = 10 * GIB
    assert found() == ("gpu", 10, 40)


@pytest.mark.parametrize(("name", "like"), [("NVIDIA A100-SXM4-40GB", "a100"), ("A new card", "gpu:40")])
def test_a_gpu_brings_its_overheads(name, like, nvml, tmp_path):
    nvml.add(40, name=name)
    device, listed = detect_device({}, 1, tmp_path), device_named(like)
    assert (device.runtime_bytes, device.group_bytes) == (listed.runtime_bytes, listed.group_bytes)
    assert (device.cores_per_host, device.cores) == (1, 0)


def test_a_small_gpu_refuses_only_if_a_rank_must_use_it(found, nvml):
    nvml.add(4)
    nvml.add(80)
    assert found(ranks=1) == ("gpu", 4, 80)
    assert found(ranks=2) == ("gpu", 4, 4)
    assert found(CUDA_VISIBLE_DEVICES="1") == ("gpu", 4, 80)
    assert found(CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == ("gpu", 4, 4)


def test_a_rank_may_have_both_halves_of_an_old_tpu_chip(found):
    assert found({f"{PCI}/vendor": "0x1ae0", f"{PCI}/device": "0x0027"})[::2] == ("tpu", 32)


def test_a_job_told_to_use_the_cpu_is_judged_by_the_host(found):
    tpu = {f"{PCI}/vendor": "0x1ae0", f"{PCI}/device": "0x006f"}
    assert found(tpu, JAX_PLATFORMS="cpu") == found(tpu, PJRT_DEVICE="CPU") == ("cpu", 64, 64)


@pytest.mark.parametrize(("runtime", "kind"), [("jax", "cpu"), ("torch", "gpu")])
def test_only_a_jax_job_leaves_a_gpu_for_jax_platforms(runtime, kind, nvml):
    nvml.add(4)
    context = NodeContext(runtime, environ={"JAX_PLATFORMS": "cpu"})
    request = MemoryRequest(Model("config.json", 10**9), forced_device(context, 1))
    script = ScriptContext("train.py", [], context.environ, device_count=1, forces_cpu=True)
    assert assess_request(request, script, Reading(), 1).fit.job.device.kind == kind


@pytest.mark.parametrize(
    ("family", "size", "usable", "most"),
    [("Trn1", "", 16, 16), ("Trn2", "", 24, 24), ("Trn2", "1", 12, 24), ("Trn3", "2", 36, 36)],
)
def test_a_neuroncore(family, size, usable, most, found):
    files = {"sys/devices/virtual/neuron_device/neuron0/info/architecture/instance_type": family}
    assert found(files, NEURON_LOGICAL_NC_CONFIG=size) == ("neuron", usable, most)


def test_a_gpu_that_does_not_tell_its_memory_is_not_judged(found, nvml):
    nvml.add(80)
    nvml.failing, nvml.code = "nvmlDeviceGetMemoryInfo", 3
    assert found() is None


def amd_card(number, gib, used_gib=0, *, bank_gib=None, device_id=0x74A1, given=True):
    nodes, render = "sys/class/kfd/kfd/topology/nodes", f"renderD{128 + number}"
    node = f"{nodes}/{number + 1}"
    return {
        "dev/kfd": "",
        f"{nodes}/0/properties": "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0",
        f"{node}/properties": f"simd_count 1216\ndevice_id {device_id}\ndrm_render_minor {128 + number}\n"
        f"unique_id {0x4B2C1A9F00000000 + number}",
        f"{node}/mem_banks/0/properties": f"heap_type 1\nsize_in_bytes {(bank_gib or gib) * GIB}",
        f"sys/class/drm/{render}/device/mem_info_vram_total": gib * GIB,
        f"sys/class/drm/{render}/device/mem_info_vram_used": used_gib * GIB,
        **({f"dev/dri/{render}": ""} if given else {}),
    }


@pytest.mark.parametrize(
    ("environ", "usable"),
    [
        ({}, 92),
        ({"HIP_VISIBLE_DEVICES": "0"}, 192),
        ({"CUDA_VISIBLE_DEVICES": "0,1,-1,2"}, 182),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "2"}, 182),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "0"}, 182),
        ({"ROCR_VISIBLE_DEVICES": "GPU-4b2c1a9f00000002", "HIP_VISIBLE_DEVICES": "0"}, 92),
        ({"HIP_VISIBLE_DEVICES": ""}, None),
        ({"ROCR_VISIBLE_DEVICES": "7"}, None),
    ],
)
def test_amd_gpus_under_their_masks(environ, usable, found):
    files = amd_card(0, 192) | amd_card(1, 192, 10) | amd_card(2, 192, 100)
    assert found(files, **environ) == (usable and ("gpu", usable, 192))


def test_a_small_amd_gpu_refuses_only_if_a_rank_must_use_it(found):
    files = amd_card(0, 24) | amd_card(1, 64) | amd_card(2, 16, given=False)
    assert found(files) == found(HIP_VISIBLE_DEVICES="0") == ("gpu", 24, 64)
    assert found(ranks=2) == ("gpu", 24, 24)


@pytest.mark.parametrize(
    "card",
    [amd_card(1, 192, bank_gib=24), amd_card(1, 16, bank_gib=96), amd_card(1, 128, device_id=0x74A0)],
    ids=["partitioned", "computes in host memory", "MI300A"],
)
def test_an_amd_gpu_whose_vram_is_not_the_limit_is_not_judged(card, found):
    assert found(amd_card(0, 192) | card) is None


def test_an_amd_gpu_for_a_display_is_not_judged(found):
    assert found(amd_card(0, 2)) is None
