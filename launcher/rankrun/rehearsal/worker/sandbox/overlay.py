"""The file system as the script sees it: what the ranks have written, laid over the real files.

As in overlayfs, writes go to an upper layer: /a/b is stored at DIRECTORY/upper/a/b. Real files are never
moved or removed. Instead, a log that the ranks share says which real path, if any, appears at a given path.

The sandbox patches `os` but not `posix`, so this package calls `posix` to reach the real file system.
"""

import errno
import fcntl
import json
import os
import posix
import resource
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from rankrun.rehearsal.worker import recorder

_SPECIAL_DIRECTORIES = ("/proc", "/sys", "/dev")
_MAX_SYMLINKS = 40


class Entry(NamedTuple):
    """A path, resolved against both layers."""

    path: str  # as the script knows it, with symlinks resolved
    upper: str  # where it is, or would be, in the upper layer
    real: str | None  # the real file that appears at this path, if any
    in_upper: bool
    mode: int  # 0 if nothing exists at this path
    is_unchanged: bool  # the script's own spelling of the path leads to the same file without the overlay
    is_special: bool = False  # under /proc, /sys or /dev, which are not overlaid

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def location(self) -> str:
        """Where the file really is. A directory that is in both layers keeps its real identity."""
        if self.real and (not self.in_upper or (self.is_directory and self.real == self.path)):
            return self.real
        return self.upper


class _View(NamedTuple):
    """The replayed log. It is replaced as a whole, so threads can read it without a lock."""

    log_bytes: int
    origins: dict[str, str | None]  # the real path that appears at each path, or None if it was removed
    directories: dict[str, Entry]  # a cache of resolved directories


_private = _upper_root = _log = ""
_view = _View(0, {}, {})
_lock_state = threading.local()


def start(directory: str) -> None:
    """Starts the overlay and its quota in the rehearsal's private directory, which the ranks share."""
    global _private, _upper_root, _log
    _private, _upper_root, _log = directory, f"{directory}/upper", f"{directory}/overlay.log"
    os.makedirs(_upper_root, exist_ok=True)
    posix.close(posix.open(_log, os.O_WRONLY | os.O_CREAT, 0o600))
    _start_quota()


def is_private(path: str) -> bool:
    """Whether a path is in the rehearsal's own directory, where writes need no redirection."""
    return _is_within(path, _private)


def is_special(path: str) -> bool:
    return any(_is_within(path, top) for top in _SPECIAL_DIRECTORIES) and not _is_within(path, "/dev/shm")


def script_path(location: str) -> str:
    """The path by which the script knows a location in the upper layer."""
    return (location[len(_upper_root) :] or "/") if _is_within(location, _upper_root) else location


def location_of(descriptor: int) -> str:
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def os_error(code: int, path: Any = None) -> OSError:
    return OSError(code, os.strerror(code), path)


def find(path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
    """Resolves a path. Raises OSError if its parent directory is missing."""
    name = os.fsdecode(path)
    if not name:
        raise os_error(errno.ENOENT, name)
    if name[0] != "/":
        name = f"{script_path(posix.getcwd() if dir_fd is None else location_of(dir_fd))}/{name}"
    try:
        return _find(_current_view(), name.rstrip("/"), follow or name[-1] == "/", 0)
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def names_in(directory: Entry) -> list[str]:
    """The names in a directory, from both layers."""
    origins = _current_view().origins
    names = dict.fromkeys(posix.listdir(directory.real) if directory.real else ())
    for path, origin in origins.items():
        parent, name = os.path.split(path)
        if parent == directory.path and origin:
            names[name] = None
        elif parent == directory.path:
            names.pop(name, None)
    return list(names | dict.fromkeys(posix.listdir(directory.upper) if directory.in_upper else ()))


def mirror_parent(entry: Entry) -> None:
    """Creates an entry's parent directory in the upper layer."""
    mirror(find(os.path.dirname(entry.path)))


def mirror(directory: Entry) -> None:
    """Creates a directory in the upper layer, unless it is already there."""
    if not directory.in_upper:
        mirror_parent(directory)
        with suppress(FileExistsError):  # another rank was faster
            posix.mkdir(directory.upper)
        record()


def record(path: str = "", origin: str | None = None, moved_from: str = "") -> None:
    """Tells all ranks which real file appears at a path. Without a path, it invalidates their caches."""
    descriptor = posix.open(_log, os.O_WRONLY | os.O_APPEND)
    try:
        posix.write(descriptor, json.dumps([path, origin, moved_from]).encode() + b"\n")
    finally:
        posix.close(descriptor)


@contextmanager
def locked() -> Iterator[None]:
    """Makes a change of several steps atomic across ranks and threads, which lock files rely on."""
    if getattr(_lock_state, "is_held", False):  # a finalizer or a signal handler has interrupted a change
        yield
        return
    recorder.wait_for_peers()
    descriptor = posix.open(_log, os.O_WRONLY)
    try:
        _lock_state.is_held = True
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may hold the descriptor too
        _lock_state.is_held = False
        posix.close(descriptor)


def _is_within(path: str, directory: str) -> bool:
    return path.startswith(directory) and path[len(directory) : len(directory) + 1] in ("", "/")


def _current_view() -> _View:
    global _view
    view, size = _view, posix.stat(_log).st_size
    if size == view.log_bytes:
        return view
    descriptor = posix.open(_log, os.O_RDONLY)
    try:
        lines = posix.pread(descriptor, size - view.log_bytes, view.log_bytes).split(b"\n")[:-1]
    finally:
        posix.close(descriptor)
    origins = view.origins
    for path, origin, moved_from in map(json.loads, lines):
        if path:
            origins = _replay(origins, path, origin, moved_from)
    _view = view = _View(view.log_bytes + sum(map(len, lines)) + len(lines), origins, {})
    return view


def _replay(
    origins: dict[str, str | None], path: str, origin: str | None, moved_from: str
) -> dict[str, str | None]:
    after = {known: real for known, real in origins.items() if not _is_within(known, path)}
    if moved_from:
        for known in [known for known in after if _is_within(known, moved_from)]:
            after[path + known[len(moved_from) :]] = after.pop(known)
        after[moved_from] = None
    after[path] = origin
    return after


def _find(view: _View, path: str, follow: bool, links: int) -> Entry:
    if not path:
        return Entry("/", _upper_root, "/", True, stat.S_IFDIR, True)
    head, _, name = path.rpartition("/")
    parent = view.directories.get(head)
    if parent is None:
        parent = _find(view, head, True, links)
        if not parent.is_directory and not parent.is_special:
            raise os_error(errno.ENOTDIR if parent.mode else errno.ENOENT)
        if not is_private(parent.path):  # native code changes those without logging it
            view.directories[head] = parent
    if name in ("", "."):
        return parent
    if name == ".." and not parent.is_special:
        entry = _find(view, parent.path.rpartition("/")[0], True, links)
        return entry if parent.is_unchanged else entry._replace(is_unchanged=False)
    entry = _child(view, parent, name)
    if not follow or not stat.S_ISLNK(entry.mode):
        return entry
    if links == _MAX_SYMLINKS:
        raise os_error(errno.ELOOP)
    target = os.path.join(parent.path, posix.readlink(entry.location))
    found = _find(view, target.rstrip("/"), True, links + 1)
    return found if entry.is_unchanged else found._replace(is_unchanged=False)


def _child(view: _View, parent: Entry, name: str) -> Entry:
    path = f"{parent.path.rstrip('/')}/{name}"
    if (parent.is_special or path in _SPECIAL_DIRECTORIES) and path != "/dev/shm":
        return Entry(path, path, path, False, 0, parent.is_unchanged, is_special=True)
    in_private = is_private(path)
    upper = path if in_private else _upper_root + path
    upper_mode = _mode_of(upper) if parent.in_upper or parent.is_special or in_private else 0
    inherited = f"{parent.real.rstrip('/')}/{name}" if parent.real and path != _private else None
    real = view.origins.get(path, inherited)
    real_mode = _mode_of(real) if real else 0
    if in_private:
        is_unchanged = not real
    else:
        is_merged = stat.S_ISDIR(upper_mode) and stat.S_ISDIR(real_mode)
        is_unchanged = real == path and (is_merged or not upper_mode)
    return Entry(
        path,
        upper,
        real=real if real_mode else None,
        in_upper=bool(upper_mode),
        mode=upper_mode or real_mode,
        is_unchanged=parent.is_unchanged and is_unchanged,
    )


def _mode_of(location: str) -> int:
    try:
        return posix.lstat(location).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


# --- The quota, which keeps a rehearsal from filling the disk ---


QUOTA_BYTES = 8 * 2**30

_quota = _free_at_start = 0


def _start_quota() -> None:
    global _quota, _free_at_start
    _free_at_start = _free_bytes()
    _quota = min(QUOTA_BYTES, _free_at_start // 2 or QUOTA_BYTES)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    if soft == resource.RLIM_INFINITY or soft > _quota:
        resource.setrlimit(resource.RLIMIT_FSIZE, (_quota, hard))
    # The kernel's error says only "File too large", so the report gets a note with the reason.
    signal.signal(signal.SIGXFSZ, lambda *_: recorder.note(f"a write failed because {_quota_message()}"))


def check_quota(path: str) -> None:
    """Raises if the quota is exceeded. Summing file sizes is slow, so free space is checked first."""
    if _free_at_start - _free_bytes() > _quota and _bytes_in(_private) > _quota:
        raise OSError(errno.EDQUOT, _quota_message(), path)


def fits_quota(size: int) -> bool:
    return size < _quota


@contextmanager
def quota_lifted() -> Iterator[None]:
    """Lifts the limit on a file's size. This is for sparse files, which take no space."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def _quota_message() -> str:
    return f"a rehearsal writes at most {_quota / 2**30:.3g} GiB"


def _free_bytes() -> int:
    disk = posix.statvfs(_private)
    return disk.f_bavail * disk.f_frsize


def _bytes_in(directory: str) -> int:
    total = 0
    with suppress(OSError), posix.scandir(directory) as entries:  # other ranks may be removing files
        for entry in entries:
            is_directory = entry.is_dir(follow_symlinks=False)
            total += _bytes_in(os.fspath(entry)) if is_directory else posix.lstat(entry).st_blocks * 512
    return total
