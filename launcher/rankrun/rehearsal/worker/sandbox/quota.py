"""Keeps a rehearsal from filling the disk."""

import errno
import os
import posix
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rankrun.rehearsal.worker import journal

MOST_BYTES = 8 * 2**30

_folder = ""
_limit = _free_at_first = 0


def begin(folder: str) -> None:
    global _folder, _limit, _free_at_first
    _folder = folder
    _free_at_first = _free_bytes()
    _limit = min(MOST_BYTES, _free_at_first // 2 or MOST_BYTES)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    if soft == resource.RLIM_INFINITY or soft > _limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (_limit, hard))
    # The kernel's own words are only "File too large".
    signal.signal(signal.SIGXFSZ, lambda *_: journal.note(f"a write failed, as {_rule()}"))


def check(path: str) -> None:
    """Adding up the files is slow, so it waits until the disk has lost as much as the limit."""
    if _free_at_first - _free_bytes() > _limit and _bytes_in(_folder) > _limit:
        raise OSError(errno.EDQUOT, _rule(), path)


def admits(size: int) -> bool:
    return size < _limit


@contextmanager
def lifted() -> Iterator[None]:
    """For a sparse file, which takes no room."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def _rule() -> str:
    return f"a rehearsal writes at most {_limit / 2**30:.3g} GiB"


def _free_bytes() -> int:
    disk = posix.statvfs(_folder)
    return disk.f_bavail * disk.f_frsize


def _bytes_in(folder: str) -> int:
    total = 0
    with suppress(OSError), posix.scandir(folder) as entries:
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            total += _bytes_in(os.fspath(entry)) if is_folder else posix.lstat(entry).st_blocks * 512
    return total
