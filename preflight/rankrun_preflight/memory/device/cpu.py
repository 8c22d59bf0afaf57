"""A rank's share of the host's memory."""

from pathlib import Path

from ...devices.kernel_files import control_groups, number_in, text_of
from .core import Device


def host_share(ranks: int, root: Path = Path("/")) -> Device:
    ram = _ram_bytes(root)
    name = "cpu" if ranks == 1 else f"cpu (shared by {ranks} ranks)"
    return Device(name, "cpu", ram // ranks, (ram + _swap_bytes(root)) // ranks)


def _ram_bytes(root: Path) -> int:
    """Physical memory, or the tightest limit of our control group and its ancestors."""
    import psutil

    limits = [
        limit
        for group in control_groups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (limit := number_in(group / name)) is not None
    ]
    return min([psutil.virtual_memory().total, *limits])


def _swap_bytes(root: Path) -> int:
    # psutil.swap_memory() prints a warning in sandboxes that have no /proc/vmstat.
    for line in text_of(root / "proc/meminfo").splitlines():
        if line.startswith("SwapTotal:"):
            return int(line.split()[1]) * 1024
    return 0
