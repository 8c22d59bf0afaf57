import pytest

from rankrun.ranks.numa import cpus_by_gpu

GPUS = ["0000:01:00.0", "0000:02:00.0", "0000:81:00.0"]


@pytest.fixture
def sysfs(scratch):
    """One socket, two NUMA nodes of two cores, each core with two threads and its own cache."""
    for gpu, node in zip(GPUS, (0, 0, 1), strict=True):
        scratch.write(f"bus/pci/devices/{gpu}/numa_node", f"{node}\n")
        scratch.write(f"devices/system/node/node{node}/cpulist", f"{4 * node}-{4 * node + 3}\n")
    for cpu in range(8):
        pair = f"{cpu & ~1}-{cpu | 1}\n"
        files = {
            "topology/physical_package_id": "0\n",
            "topology/thread_siblings_list": pair,
            "cache/index3/level": "3\n",
            "cache/index3/shared_cpu_list": pair,
        }
        for name, text in files.items():
            scratch.write(f"devices/system/cpu/cpu{cpu}/{name}", text)
    return scratch.folder


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("node", [range(4), range(4), range(4, 8)]),
        ("socket", [range(8)] * 3),
        ("exclusive", [range(2), range(2, 4), range(4, 8)]),
        ("core-complex", [range(2), range(2, 4), range(4, 6)]),
    ],
)
def test_modes(sysfs, mode, expected):
    assert cpus_by_gpu(mode, GPUS, set(range(8)), sysfs) == [set(cpus) for cpus in expected]


def test_cpus_outside_our_own_affinity_are_never_given(sysfs):
    with pytest.raises(ValueError, match="near GPU 2"):
        cpus_by_gpu("node", GPUS, {0, 1}, sysfs)
