"""The functions of `os` that change files, carried out in the shadow."""

import errno
import os
import posix
import re
import stat
from collections.abc import Callable
from typing import Any

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.sandbox import overlay, quota, reading
from rankrun.rehearsal.worker.sandbox.overlay import Entry, failure

MOST_COPIED_BYTES = 256 * 2**20
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_NOT_WORTH_TELLING = re.compile(
    r"/(__pycache__|\.cache|\.locks)(/|$)|/\.?tmp\w{8}(\.\w+|/[^/]+)?$|\.(lock|tmp|incomplete)$|^/dev/shm/"
)
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")


def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    is_exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
    follow = not is_exclusive and not flags & os.O_NOFOLLOW
    entry = overlay.find(path, dir_fd, follow)
    if entry.path in _STREAMS:  # they may lead to a file that Landlock would not open again
        return posix.dup(_STREAMS[entry.path])
    if entry.is_kernels:
        return posix.open(entry.path, flags, mode)
    if flags & os.O_TMPFILE == os.O_TMPFILE and entry.is_folder:
        overlay.mirror(entry)
        return posix.open(entry.shadow, flags, mode)
    if not flags & WRITES or (stat.S_ISFIFO(entry.mode) and entry.is_written):  # which may block
        return posix.open(reading.enterable(entry), flags, mode)
    with overlay.exclusively():
        entry = overlay.find(path, dir_fd, follow)
        if entry.mode and is_exclusive:
            raise failure(errno.EEXIST)
        if not entry.mode and not flags & os.O_CREAT:
            raise failure(errno.ENOENT)
        if entry.is_folder or stat.S_ISLNK(entry.mode):
            raise failure(errno.EISDIR if entry.is_folder else errno.ELOOP)
        _prepare(entry, keeps=not flags & os.O_TRUNC, appends=bool(flags & os.O_APPEND))
        return posix.open(entry.shadow, flags, mode)


def writable(path: Any, keeps: bool) -> str:
    """Where native code may write what the script means by a path. `keeps` is for a change in place."""
    with overlay.exclusively():
        entry = overlay.find(path)
        if entry.is_folder:
            overlay.mirror(entry)
        elif not entry.is_kernels:
            _prepare(entry, keeps)
        return entry.shadow


def truncate(path: Any, length: int) -> None:
    if isinstance(path, int):
        posix.ftruncate(path, length)
        return
    descriptor = open_descriptor(path, os.O_WRONLY | (0 if length else os.O_TRUNC))
    try:
        posix.ftruncate(descriptor, length)
    finally:
        posix.close(descriptor)


def creating(function: Callable[..., None]) -> Callable[..., None]:
    def create(path: Any, *arguments: Any, dir_fd: int | None = None, **options: Any) -> None:
        with overlay.exclusively():
            function(_vacant(path, dir_fd).shadow, *arguments, **options)

    return create


def symlink(src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
    with overlay.exclusively():
        posix.symlink(src, _vacant(dst, dir_fd).shadow)


def link(
    src: Any,
    dst: Any,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    follow_symlinks: bool = True,
) -> None:
    with overlay.exclusively():
        source = _existing(src, src_dir_fd, follow_symlinks)
        if source.is_folder:
            raise failure(errno.EPERM)
        target = _vacant(dst, dst_dir_fd)
        if source.is_written:
            posix.link(source.shadow, target.shadow, follow_symlinks=False)
        else:  # a true link would let writes through to the real file
            overlay.record(target.path, source.real)


def unlink(path: Any, *, dir_fd: int | None = None) -> None:
    with overlay.exclusively():
        entry = _existing(path, dir_fd)
        if entry.is_folder:
            raise failure(errno.EISDIR)
        _remove(entry, posix.unlink)


def rmdir(path: Any, *, dir_fd: int | None = None) -> None:
    with overlay.exclusively():
        entry = _existing(path, dir_fd)
        _require_empty_folder(entry)
        _remove(entry, posix.rmdir)


def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    with overlay.exclusively():
        source, target = _existing(src, src_dir_fd), _changeable(dst, dst_dir_fd)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + "/"):
            raise failure(errno.EINVAL)
        if target.mode and source.is_folder:
            _require_empty_folder(target)
        elif target.is_folder:
            raise failure(errno.EISDIR)
        overlay.make_folder_for(source)
        overlay.make_folder_for(target)
        if source.is_written:
            _move(source.shadow, target.shadow)
        elif target.is_written:
            (posix.rmdir if target.is_folder else posix.unlink)(target.shadow)
        if source.real or target.real or not stat.S_ISREG(source.mode):
            overlay.record(target.path, source.real, moved_from=source.path)
        if source.real:
            _tell(source)
        _tell(target)


def describing(function: Callable[..., None], follows: bool = True) -> Callable[..., None]:
    """For modes, owners, times and attributes. Those of a real file stay, as they are not worth a copy."""

    def describe(path: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(path, int):
            if overlay.is_private(overlay.location_of(path)):
                function(path, *arguments, **options)
            return
        entry = _existing(path, options.pop("dir_fd", None), options.get("follow_symlinks", follows))
        if entry.is_written:
            function(entry.shadow, *arguments, **options)
            if entry.is_folder:  # the launcher has to remove it
                posix.chmod(entry.shadow, posix.stat(entry.shadow).st_mode | stat.S_IRWXU)

    return describe


def _changeable(path: Any, dir_fd: int | None, follow: bool = False) -> Entry:
    entry = overlay.find(path, dir_fd, follow)
    if entry.is_kernels:
        raise failure(errno.EACCES)
    return entry


def _existing(path: Any, dir_fd: int | None, follow: bool = False) -> Entry:
    entry = _changeable(path, dir_fd, follow)
    if not entry.mode:
        raise failure(errno.ENOENT)
    return entry


def _vacant(path: Any, dir_fd: int | None) -> Entry:
    entry = _changeable(path, dir_fd)
    if entry.mode:
        raise failure(errno.EEXIST)
    overlay.make_folder_for(entry)
    _tell(entry)
    return entry


def _require_empty_folder(entry: Entry) -> None:
    if not entry.is_folder or overlay.names_in(entry):
        raise failure(errno.ENOTEMPTY if entry.is_folder else errno.ENOTDIR)


def _remove(entry: Entry, function: Callable[[str], None]) -> None:
    if entry.real:
        overlay.make_folder_for(entry)  # so that its listing is no longer taken from the real one
        overlay.record(entry.path, None)
        _tell(entry)
    if entry.is_written:
        function(entry.shadow)
        if not stat.S_ISREG(entry.mode):
            overlay.record()


def _prepare(entry: Entry, keeps: bool, appends: bool = False) -> None:
    quota.check(entry.path)
    overlay.make_folder_for(entry)
    _tell(entry)
    if entry.is_written or not entry.real:
        return
    real = posix.stat(entry.real)
    size = real.st_size if keeps else 0
    if size <= MOST_COPIED_BYTES:
        _copy(entry.real, entry.shadow, size)
        return
    journal.note(f"{entry.path} is too large to copy, so the script sees zeros in place of its content")
    _copy(entry.real, entry.shadow, 0)
    if not appends or quota.admits(size):
        with quota.lifted():
            truncate(entry.shadow, size)


def _copy(source: str, target: str, size: int) -> None:
    """Under another name at first, since readers take no lock."""
    draft = os.path.join(os.path.dirname(target), ".rankrun-draft")
    writer = posix.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, posix.stat(source).st_mode | 0o600)
    try:
        if size:
            with open(posix.open(source, os.O_RDONLY), "rb") as reader:
                while posix.sendfile(writer, reader.fileno(), None, size):
                    pass
        posix.rename(draft, target)
    except OSError:
        posix.unlink(draft)
        raise
    finally:
        posix.close(writer)


def _move(source: str, target: str) -> None:
    try:
        posix.rename(source, target)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    # The first version of Landlock allows no move from one folder to another.
    found = posix.lstat(source)
    if stat.S_ISDIR(found.st_mode):
        os.makedirs(target, exist_ok=True)
        for name in posix.listdir(source):
            _move(f"{source}/{name}", f"{target}/{name}")
        posix.rmdir(source)
        return
    if stat.S_ISLNK(found.st_mode):
        posix.symlink(posix.readlink(source), f"{target}.rankrun-draft")
        posix.rename(f"{target}.rankrun-draft", target)
    else:
        _copy(source, target, found.st_size)
    posix.unlink(source)


def _tell(entry: Entry) -> None:
    caches = tuple(os.path.join(os.environ[name], "") for name in _CACHE_VARIABLES if os.environ.get(name))
    is_scratch = overlay.is_private(entry.path) or _NOT_WORTH_TELLING.search(entry.path)
    if not is_scratch and not entry.path.startswith(caches):
        journal.diverted(entry.path)
