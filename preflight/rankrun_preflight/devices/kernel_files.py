"""Files under /sys and /proc, any of which may be absent, forbidden or gone a moment later."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def text_of(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def number_in(file: Path) -> int | None:
    text = text_of(file)
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else None


def target_of(link: Path | str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def numbered(folder: Path, prefix: str = "") -> list[int]:
    """The n of each entry called <prefix><n>, in order."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(f"{prefix}([0-9]+)", name)))


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our control group and its ancestors, in both versions of the hierarchy."""
    for line in text_of(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        level = PurePosixPath(group.lstrip("/"))
        yield from (mount / ancestor for ancestor in (level, *level.parents))
