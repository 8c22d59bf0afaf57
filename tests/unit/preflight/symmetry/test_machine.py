from dataclasses import replace

import pytest

from rankrun_preflight.hardware.facts import Accelerator, Inventory
from rankrun_preflight.hardware.limits import Limits
from rankrun_preflight.ranksets import Node
from rankrun_preflight.symmetry import machine

H100 = Inventory("nvidia", count=8, units=(Accelerator(0, "H100"),))


def root_with(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize(
    ("odd", "nproc", "expected"),
    [
        (replace(H100, units=(Accelerator(0, "A100"),)), 4, "warning h1"),
        (Inventory(), 4, "warning h1"),
        (replace(H100, count=7), 4, "warning h1"),
        (replace(H100, count=2), 2, ""),
        (replace(H100, count=4, masked=True), 4, ""),
        (Inventory(unread="no answer"), 4, ""),
    ],
)
def test_devices(tmp_path, verdict, odd, nproc, expected):
    hosts = {Node("h0", 0, 0, 4): H100, Node("h1", 1, 4, nproc): odd}
    entries = {node: machine.read_devices(inventory, False, tmp_path) for node, inventory in hosts.items()}
    assert verdict(machine.compare_machines(entries)) == expected


@pytest.mark.parametrize(("version", "expected"), [("550.54.15", ""), ("535.10", "warning h1"), ("", "")])
def test_drivers(tmp_path, spread, verdict, version, expected):
    banner = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5\nGCC version: 12.2.0"
    one = root_with(tmp_path / "a", {"proc/driver/nvidia/version": banner})
    other = root_with(tmp_path / "b", {"sys/module/nvidia/version": version})
    entries = spread(*(machine.read_devices(H100, False, root) for root in (one, other)))
    assert verdict(machine.compare_machines(entries)) == expected


@pytest.mark.parametrize(
    ("state", "environ", "expected"),
    [("1: DOWN", {}, "warning h1 h2"), ("4: ACTIVE", {}, ""), ("1: DOWN", {"NCCL_IB_DISABLE": "1"}, "")],
)
def test_infiniband(tmp_path, spread, verdict, state, environ, expected):
    up = root_with(tmp_path / "a", {"sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE\n"})
    other = root_with(tmp_path / "b", {"sys/class/infiniband/ibp3s0/ports/1/state": state})
    entries = spread(*(machine.read_infiniband(environ, root) for root in (up, other, other)))
    assert verdict(machine.compare_machines(entries)) == expected


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        ({"shm_bytes": 64 << 20}, "warning h1"),
        ({"open_files": 1024}, "warning h1"),
        ({"memlock_bytes": 64 << 10}, "warning h1"),
        ({"memlock_bytes": 64 << 10, "has_rdma": False}, ""),
        ({"shm_bytes": 500 << 30, "open_files": 1 << 20}, ""),
    ],
)
def test_limits(spread, verdict, odd, expected):
    usual = Limits(shm_bytes=32 << 30, open_files=65536, has_rdma=True)
    entries = spread(*map(machine.describe_limits, (usual, replace(usual, **odd))))
    assert verdict(machine.compare_machines(entries)) == expected


@pytest.mark.parametrize(
    ("times", "round_trip", "expected"),
    [
        ((0, 1, -2), 0.01, ""),
        ((0, 90, 91), 0.01, "warning h0"),
        ((90, 0), 0.01, "warning h1"),
        ((0, 20, 1), 30, ""),
    ],
)
def test_clocks(spread, verdict, times, round_trip, expected):
    assert verdict(machine.compare_clocks(spread(*times), round_trip)) == expected
