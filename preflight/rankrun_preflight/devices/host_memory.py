"""How much of the host's memory this process and its children may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def ram_bytes(root: Path = Path("/")) -> int:
    """Physical memory, or the tightest limit of our control group and its ancestors."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # no such level, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def swap_bytes(root: Path = Path("/")) -> int:
    # psutil.swap_memory() prints a warning in sandboxes that have no /proc/vmstat.
    for line in _lines(root / "proc/meminfo"):
        if line.startswith("SwapTotal:"):
            return int(line.split()[1]) * 1024
    return 0


def _limit_files(root: Path) -> Iterator[Path]:
    for line in _lines(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        level = PurePosixPath(group.lstrip("/"))
        yield from (mount / ancestor / name for ancestor in (level, *level.parents))


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []
