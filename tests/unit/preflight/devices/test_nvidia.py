import sys

import pytest

from rankrun_preflight.hardware.nvidia import Gpu, visible_gpus


def uuids(**environ):
    return [gpu.uuid for gpu in visible_gpus(environ)]


def test_a_gpu_is_read_and_nvml_is_closed(nvml):
    nvml.add(80, used_gib=3)
    assert visible_gpus({}) == [Gpu("Card 80GB", "GPU-0abc", 80 << 30, 77 << 30, "0000:3b:00.0")]
    assert nvml.sessions == 0


@pytest.mark.parametrize(
    ("mask", "cards"),
    [
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2,0", [2, 0]),
        (" 1, 2", [1, 2]),
        ("1gpu2,2", [1, 2]),
        ("0,-1,1", [0]),
        ("0,7,1", [0]),
        ("1,1", []),
        ("GPU-2abc,GPU-1", [2, 1]),
        ("GPU-", []),
    ],
)
def test_the_mask(mask, cards, nvml):
    for _ in range(3):
        nvml.add(80)
    assert uuids(CUDA_VISIBLE_DEVICES=mask) == [f"GPU-{card}abc" for card in cards]


def test_the_larger_gpu_comes_first_unless_bus_order_is_asked_for(nvml):
    nvml.add(4)
    nvml.add(80)
    assert uuids() == ["GPU-1abc", "GPU-0abc"]
    assert uuids(CUDA_DEVICE_ORDER="PCI_BUS_ID") == ["GPU-0abc", "GPU-1abc"]


def test_a_mig_gpu_offers_its_instances(nvml):
    nvml.add(80, mig_gib=[None, 10, 40])
    assert uuids() == ["MIG-01"]
    assert [gpu.total_bytes for gpu in visible_gpus({"CUDA_VISIBLE_DEVICES": "MIG-02"})] == [40 << 30]


@pytest.mark.parametrize("function", ["nvmlInit", "nvmlDeviceGetHandleByIndex", "nvmlDeviceGetMemoryInfo"])
def test_an_nvml_error_gives_no_gpus(function, nvml):
    nvml.add(80)
    nvml.failing = function
    assert (visible_gpus({}), nvml.sessions) == ([], 0)


def test_no_binding_gives_no_gpus(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert visible_gpus({}) == []
