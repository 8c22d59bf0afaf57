"""The file system as the script sees it: what the ranks have written, laid over the real files.

What is written to /a/b is kept in FOLDER/shadow/a/b. Real files are never moved or removed: a log that the
ranks share says which real path, if any, now shows through at a path. The functions of `posix` are the real
ones throughout this package, since only those of `os` are replaced.
"""

import errno
import fcntl
import json
import os
import posix
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from rankrun.rehearsal.worker import journal

_KERNELS_OWN = ("/proc", "/sys", "/dev")
_MOST_LINKS = 40


class Entry(NamedTuple):
    path: str  # as the script knows it, with links resolved
    shadow: str  # where it is, or would be, written
    real: str | None  # what shows through, if it exists
    is_written: bool
    mode: int  # 0 if there is nothing
    is_plain: bool  # the kernel finds the same by the script's own spelling
    is_kernels: bool = False

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def location(self) -> str:
        """A folder that is in both layers keeps its real identity."""
        if self.real and (not self.is_written or (self.is_folder and self.real == self.path)):
            return self.real
        return self.shadow


class _View(NamedTuple):
    """Replaced as a whole, so that threads need no lock to read."""

    log_bytes: int
    origins: dict[str, str | None]
    folders: dict[str, Entry]


_private = _root = _log = ""
_view = _View(0, {}, {})
_turn = threading.local()


def begin(folder: str) -> None:
    global _private, _root, _log
    _private, _root, _log = folder, f"{folder}/shadow", f"{folder}/shadow.log"
    os.makedirs(_root, exist_ok=True)
    posix.close(posix.open(_log, os.O_WRONLY | os.O_CREAT, 0o600))


def is_private(path: str) -> bool:
    return _is_within(path, _private)


def is_kernels(path: str) -> bool:
    return any(_is_within(path, top) for top in _KERNELS_OWN) and not _is_within(path, "/dev/shm")


def as_known(location: str) -> str:
    return (location[len(_root) :] or "/") if _is_within(location, _root) else location


def location_of(descriptor: int) -> str:
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def failure(code: int, path: Any = None) -> OSError:
    return OSError(code, os.strerror(code), path)


def find(path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
    """Raises if the folder that would hold the path is missing."""
    name = os.fsdecode(path)
    if not name:
        raise failure(errno.ENOENT, name)
    if name[0] != "/":
        name = f"{as_known(posix.getcwd() if dir_fd is None else location_of(dir_fd))}/{name}"
    try:
        return _find(_current_view(), name.rstrip("/"), follow or name[-1] == "/", 0)
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def names_in(folder: Entry) -> list[str]:
    origins = _current_view().origins
    names = dict.fromkeys(posix.listdir(folder.real) if folder.real else ())
    for path, origin in origins.items():
        parent, name = os.path.split(path)
        if parent == folder.path and origin:
            names[name] = None
        elif parent == folder.path:
            names.pop(name, None)
    return list(names | dict.fromkeys(posix.listdir(folder.shadow) if folder.is_written else ()))


def make_folder_for(entry: Entry) -> None:
    """Gives the shadow the folder that holds an entry."""
    mirror(find(os.path.dirname(entry.path)))


def mirror(folder: Entry) -> None:
    if not folder.is_written:
        make_folder_for(folder)
        with suppress(FileExistsError):
            posix.mkdir(folder.shadow)
        record()


def record(path: str = "", origin: str | None = None, moved_from: str = "") -> None:
    """Tells all ranks what now shows through at a path. With no path, only that folders have changed."""
    descriptor = posix.open(_log, os.O_WRONLY | os.O_APPEND)
    try:
        posix.write(descriptor, json.dumps([path, origin, moved_from]).encode() + b"\n")
    finally:
        posix.close(descriptor)


@contextmanager
def exclusively() -> Iterator[None]:
    """Makes a change of several steps atomic among ranks and threads, as lock files need."""
    if getattr(_turn, "is_mine", False):  # a finalizer or a signal handler has interrupted a change
        yield
        return
    journal.let_peers_catch_up()
    descriptor = posix.open(_log, os.O_WRONLY)
    try:
        _turn.is_mine = True
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may hold the descriptor too
        _turn.is_mine = False
        posix.close(descriptor)


def _is_within(path: str, folder: str) -> bool:
    return path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", "/")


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
        return Entry("/", _root, "/", True, stat.S_IFDIR, True)
    head, _, name = path.rpartition("/")
    parent = view.folders.get(head)
    if parent is None:
        parent = _find(view, head, True, links)
        if not parent.is_folder and not parent.is_kernels:
            raise failure(errno.ENOTDIR if parent.mode else errno.ENOENT)
        if not is_private(parent.path):  # which native code changes unannounced
            view.folders[head] = parent
    if name in ("", "."):
        return parent
    if name == ".." and not parent.is_kernels:
        entry = _find(view, parent.path.rpartition("/")[0], True, links)
        return entry if parent.is_plain else entry._replace(is_plain=False)
    entry = _child(view, parent, name)
    if not follow or not stat.S_ISLNK(entry.mode):
        return entry
    if links == _MOST_LINKS:
        raise failure(errno.ELOOP)
    target = os.path.join(parent.path, posix.readlink(entry.location))
    found = _find(view, target.rstrip("/"), True, links + 1)
    return found if entry.is_plain else found._replace(is_plain=False)


def _child(view: _View, parent: Entry, name: str) -> Entry:
    path = f"{parent.path.rstrip('/')}/{name}"
    if (parent.is_kernels or path in _KERNELS_OWN) and path != "/dev/shm":
        return Entry(path, path, path, False, 0, parent.is_plain, is_kernels=True)
    is_own = is_private(path)
    shadow = path if is_own else _root + path
    written = _mode_of(shadow) if parent.is_written or parent.is_kernels or is_own else 0
    inherited = f"{parent.real.rstrip('/')}/{name}" if parent.real and path != _private else None
    real = view.origins.get(path, inherited)
    real_mode = _mode_of(real) if real else 0
    is_merged = stat.S_ISDIR(written) and stat.S_ISDIR(real_mode)
    is_plain = parent.is_plain and (not real if is_own else real == path and (is_merged or not written))
    return Entry(path, shadow, real if real_mode else None, bool(written), written or real_mode, is_plain)


def _mode_of(location: str) -> int:
    try:
        return posix.lstat(location).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0
