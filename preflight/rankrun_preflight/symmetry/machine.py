"""Compares drivers, devices, InfiniBand, limits and clocks.

A job can run on machines that differ in these, so all findings here are warnings.
"""

import bisect
import re
from collections.abc import Mapping
from pathlib import Path

from rankrun_preflight.findings import Finding
from rankrun_preflight.hardware import DEVICE_NOUNS, Inventory, Limits, counted, read_ports, text_of
from rankrun_preflight.ranksets import Node
from rankrun_preflight.symmetry.grouping import Entries, advice, differences, disagreement, finding_against

_KIND, _COUNT, _INFINIBAND = "the kind of device", "the number of devices", "InfiniBand"
_DRIVERS = {"nvidia": "the NVIDIA driver", "neuron": "the Neuron driver"}
_AMPLE = "ample"
_AMPLE_BYTES, _AMPLE_FILES = 1 << 30, 4096
_SKEW_SECONDS = 5


def read_devices(inventory: Inventory, drives_many: bool, root: Path = Path("/")) -> dict[str, str]:
    if inventory.unread:
        return {}
    entries = {_KIND: _kind_of(inventory)}
    # Hiding devices, as CUDA_VISIBLE_DEVICES does, is a choice of the user or the scheduler. It matters only
    # where a rank drives all the devices that it sees.
    if inventory.count and inventory.exact and (drives_many or not inventory.masked):
        entries[_COUNT] = counted(inventory.count, DEVICE_NOUNS[inventory.kind])
    if inventory.kind in _DRIVERS and (version := _driver_version(inventory.kind, root)):
        entries[_DRIVERS[inventory.kind]] = version
    return entries


def read_infiniband(environ: Mapping[str, str], root: Path = Path("/")) -> dict[str, str]:
    if environ.get("NCCL_IB_DISABLE") == "1":
        return {}
    usable = [port for port in read_ports(environ, root) if port.is_active and port.is_allowed]
    return {_INFINIBAND: counted(len(usable), "active port")}


def describe_limits(limits: Limits) -> dict[str, str]:
    """The limits as text. All that are large enough are "ample", since most defaults scale with the host."""
    files = limits.open_files
    entries = {
        "the limit on open files": _AMPLE if files is None or files >= _AMPLE_FILES else str(files),
        "the size of /dev/shm": _size(limits.shm_bytes),
    }
    if limits.has_rdma:  # nothing else locks much memory
        entries["the limit on locked memory"] = _size(limits.memlock_bytes)
    return entries


def compare_machines(entries: Entries) -> list[Finding]:
    findings = []
    for name, values in differences(entries):
        if name in _DRIVERS.values():
            fix = advice("install the same driver version on every host", "driver-differs")
            findings += disagreement(values, name, "driver-differs", "warning", fix)
        elif name in (_KIND, _COUNT):
            findings += _compare_devices(name, values)
        elif name == _INFINIBAND:
            findings += _compare_ports(values)
        else:
            low = [node for node, value in values.items() if value != _AMPLE]
            fix = advice("raise it on those hosts, with ulimit or the container's options", "limits-differ")
            findings += finding_against(values, low, f"{name} is lower", "limits-differ", "warning", fix)
    return findings


def compare_clocks(readings: Mapping[Node, float], round_trip: float) -> list[Finding]:
    """Finds skewed clocks. They were all read within one `round_trip`, so that much skew is allowed too."""
    allowed, times = _SKEW_SECONDS + round_trip, sorted(readings.values())

    def support(node: Node) -> tuple[int, int]:
        """How many clocks agree with this node's. The lower node rank wins a tie."""
        low, high = readings[node] - allowed, readings[node] + allowed
        return bisect.bisect_right(times, high) - bisect.bisect_left(times, low), -node.node_rank

    reference = readings[max(readings, key=support)]
    skews = {node: time - reference for node, time in readings.items() if abs(time - reference) > allowed}
    shown = dict.fromkeys(readings, "in sync") | {
        node: f"{abs(skew):,.0f} s {'ahead' if skew > 0 else 'behind'}" for node, skew in skews.items()
    }
    fix = advice("run NTP or chrony on those hosts, or timestamps and deadlines will differ", "clock-differs")
    return finding_against(shown, list(skews), "the clock differs", "clock-differs", "warning", fix)


def _compare_devices(name: str, values: Mapping[Node, str]) -> list[Finding]:
    fix = advice("use identical hosts, since the slowest one sets the pace", "devices-differ")
    if name == _KIND:
        return disagreement(values, name, "devices-differ", "warning", fix)
    # Whoever starts fewer ranks on a host knows that it has fewer devices, so only equal nodes are compared.
    findings = []
    for nproc in sorted({node.nproc for node in values}):
        alike = {node: value for node, value in values.items() if node.nproc == nproc}
        findings += disagreement(alike, name, "devices-differ", "warning", fix)
    return findings


def _compare_ports(values: Mapping[Node, str]) -> list[Finding]:
    fix = advice(
        "run ibstat on those hosts; NCCL fails or slows down when hosts differ", "infiniband-differs"
    )
    down = [node for node, value in values.items() if value.startswith("0 ")]
    if down:
        return finding_against(values, down, "InfiniBand is not active", "infiniband-differs", "warning", fix)
    return disagreement(values, _INFINIBAND, "infiniband-differs", "warning", fix)


def _kind_of(inventory: Inventory) -> str:
    if inventory.kind == "cpu":
        return "none"
    models = {unit.name for unit in inventory.units if unit.name and inventory.kind == "nvidia"}
    return ", ".join(sorted(models)) or inventory.family or DEVICE_NOUNS[inventory.kind]


def _driver_version(module: str, root: Path) -> str:
    text = text_of(root / f"sys/module/{module}/version") or text_of(root / f"proc/driver/{module}/version")
    return match[0] if (match := re.search(r"[0-9]+(\.[0-9]+)+", text)) else ""


def _size(size: int | None) -> str:
    if size is None or size >= _AMPLE_BYTES:
        return _AMPLE
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"
