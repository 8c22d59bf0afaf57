"""How much of the host's memory this process and its children may use."""

from pathlib import Path

from rankrun_preflight.devices.kernel_files import control_groups, number_in, text_of


def ram_bytes(root: Path = Path("/")) -> int:
    """Physical memory, or the tightest limit of our control group and its ancestors."""
    import psutil

    limits = [
        limit
        for group in control_groups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (limit := number_in(group / name)) is not None
    ]
    return min([psutil.virtual_memory().total, *limits])


def swap_bytes(root: Path = Path("/")) -> int:
    # psutil.swap_memory() prints a warning in sandboxes that have no /proc/vmstat.
    for line in text_of(root / "proc/meminfo").splitlines():
        if line.startswith("SwapTotal:"):
            return int(line.split()[1]) * 1024
    return 0
