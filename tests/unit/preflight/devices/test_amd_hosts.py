"""AMD GPUs, as the kernel's files describe them."""

import pytest

GIB = 1 << 30
KFD = "sys/class/kfd/kfd"


@pytest.fixture
def cards(host):
    def add(count, used_gib=0):
        host.write("dev/kfd")
        host.write(f"{KFD}/topology/nodes/0/properties", "cpu_cores_count 64\nsimd_count 0")
        for number in range(count):
            node, render = f"{KFD}/topology/nodes/{number + 1}", f"renderD{128 + number}"
            properties = (
                f"simd_count 1216\nunique_id {0xABC0 + number << 48}\ndrm_render_minor {128 + number}"
            )
            host.write(f"{node}/properties", properties)
            host.write(f"{node}/gpu_id", 500 + number)
            host.write(f"{node}/mem_banks/0/properties", f"size_in_bytes {192 * GIB}")
            host.write(f"dev/dri/{render}")
            files = {"mem_info_vram_total": 192 * GIB, "mem_info_vram_used": used_gib * GIB * (number == 0)}
            for name, value in {**files, "product_name": "AMD Instinct MI300X"}.items():
                host.write(f"sys/class/drm/{render}/device/{name}", value)

    return add


def test_a_healthy_host(host, cards):
    cards(8)
    assert (host.findings(8, "torch"), host.result.note) == ({}, "8 x MI300X")


@pytest.mark.parametrize(
    ("environ", "indexes"),
    [
        ({"ROCR_VISIBLE_DEVICES": "4,5,6,7"}, [4, 5, 6, 7]),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6,7", "HIP_VISIBLE_DEVICES": "1"}, [5]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1,0"}, [1, 0]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-abc3,0"}, [3, 0]),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,1"}, [0]),
    ],
)
def test_masks(host, cards, environ, indexes):
    cards(8)
    inventory = host.inventory(**environ)
    assert ([unit.index for unit in inventory.units], inventory.problems) == (indexes, ())


@pytest.mark.parametrize(
    ("nproc", "environ", "expected"),
    [
        (4, {"ROCR_VISIBLE_DEVICES": "0,1"}, {"too-many-ranks": "error"}),
        (4, {"ROCR_VISIBLE_DEVICES": "0,1", "HIP_VISIBLE_DEVICES": "0,1"}, {"too-many-ranks": "warning"}),
        (2, {}, {"devices-idle": "warning"}),
        (1, {"HIP_VISIBLE_DEVICES": "9"}, {"device-mask-invalid": "error"}),
        (1, {"HIP_VISIBLE_DEVICES": ""}, {"device-missing": "error"}),
    ],
)
def test_findings_name_the_mask_that_is_set(host, cards, nproc, environ, expected):
    cards(4)
    assert host.findings(nproc, "torch", environ) == expected
    assert ["HIP_VISIBLE_DEVICES", *environ][-1] in host.text
    assert "error" not in host.findings(nproc, "torch", environ, needs_device=False).values()


def test_a_full_gpu_names_its_user(host, cards):
    cards(2, used_gib=180)
    host.write(f"{KFD}/proc/77/vram_500", 180 * GIB)
    host.process(77, "python serve.py", "/dev/kfd")
    assert host.findings(2, "torch") == {"device-memory-low": "warning"}
    assert "GPU 0: pid 77 of root: python serve.py" in host.text


def test_a_processors_own_graphics_do_not_hide_an_nvidia_gpu_that_cannot_be_read(host, cards, nvml):
    cards(1)
    host.write("dev/nvidia0")
    assert host.inventory().kind == "nvidia"
