"""The file functions of `os`, implemented on the overlay. `patches.py` installs them."""

import errno
import os
import posix
import re
from collections.abc import Callable, Iterator
from stat import S_IRWXU, S_ISDIR, S_ISFIFO, S_ISLNK, S_ISREG
from typing import Any

from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.sandbox import overlay
from rankrun.rehearsal.worker.sandbox.overlay import Entry, os_error

# --- Reading ---


def path_for_reading(path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
    """The real location of what the script means by `path`."""
    if isinstance(path, int):
        return path
    entry = overlay.find(path, dir_fd, follow)
    return path if entry.is_unchanged else _same_type_as(path, openable_location(entry))


def _same_type_as(path: Any, text: str) -> Any:
    """`text` as bytes if `path` is bytes, since `os` functions return the type that they were given."""
    return os.fsencode(text) if isinstance(os.fspath(path), bytes) else text


def wrap_reader(function: Callable[..., Any], follows: bool = True) -> Callable[..., Any]:
    """Wraps a function that only reads the path in its first argument, such as `stat`."""

    def read(path: Any, *arguments: Any, **options: Any) -> Any:
        location = path_for_reading(path, options.get("dir_fd"), options.get("follow_symlinks", follows))
        return function(location, *arguments, **options)

    return read


stat, lstat = wrap_reader(posix.stat), wrap_reader(posix.lstat, follows=False)


def access(path: Any, mode: int, **options: Any) -> bool:
    try:
        return bool(wrap_reader(posix.access)(path, mode, **options))
    except OSError:
        return False


def getcwd() -> str:
    return overlay.script_path(posix.getcwd())


def openable_location(entry: Entry) -> str:
    """A location to open or to chdir to, from which `overlay.script_path` recovers the script's path."""
    if entry.is_directory and entry.real != entry.path:
        overlay.mirror(entry)
        return entry.upper
    return entry.location


def chdir(path: Any) -> None:
    posix.chdir(path if isinstance(path, int) else openable_location(overlay.find(path)))


def listdir(path: Any = None) -> list[Any]:
    path = "." if path is None else path
    directory = _overlaid_directory(path)
    if directory is None:
        return posix.listdir(path)
    return [
        name if isinstance(path, int) else _same_type_as(path, name) for name in overlay.names_in(directory)
    ]


def scandir(path: Any = None) -> Any:
    path = "." if path is None else path
    if _overlaid_directory(path) is None:
        return posix.scandir(path)
    return _ScandirIterator(_DirEntry(path, name) for name in listdir(path))


def _overlaid_directory(path: Any) -> Entry | None:
    """The directory at `path`, or None if its real listing is still right."""
    directory = overlay.find(".", path) if isinstance(path, int) else overlay.find(path)
    if directory.is_special or (directory.is_unchanged and not directory.in_upper):
        return None
    if not directory.is_directory:
        raise os_error(errno.ENOTDIR if directory.mode else errno.ENOENT, path)
    return directory


class _ScandirIterator:
    def __init__(self, entries: Iterator["_DirEntry"]) -> None:
        self._entries = entries

    def __iter__(self) -> "_ScandirIterator":
        return self

    def __next__(self) -> "_DirEntry":
        return next(self._entries)

    def __enter__(self) -> "_ScandirIterator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _DirEntry:
    """A replacement for `os.DirEntry`, which Python code cannot instantiate."""

    def __init__(self, directory: Any, name: Any) -> None:
        self._dir_fd = directory if isinstance(directory, int) else None
        self.name, self.path = name, name if isinstance(directory, int) else os.path.join(directory, name)

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        return stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return int(self.stat(follow_symlinks=False).st_ino)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False

    def _mode(self, follow: bool) -> int:
        try:
            return int(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:  # os.DirEntry also answers False for a missing file
            return 0


# --- Writing ---


_MAX_COPIED_BYTES = 256 * 2**20
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_SCRATCH_PATHS = re.compile(
    r"/(__pycache__|\.cache|\.locks)(/|$)|/\.?tmp\w{8}(\.\w+|/[^/]+)?$|\.(lock|tmp|incomplete)$|^/dev/shm/"
)
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")


def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    is_exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
    follow = not is_exclusive and not flags & os.O_NOFOLLOW
    entry = overlay.find(path, dir_fd, follow)
    if entry.path in _STREAMS:  # they may point to a file that Landlock would not let us reopen
        return posix.dup(_STREAMS[entry.path])
    if entry.is_special:
        return posix.open(entry.path, flags, mode)
    if flags & os.O_TMPFILE == os.O_TMPFILE and entry.is_directory:
        overlay.mirror(entry)
        return posix.open(entry.upper, flags, mode)
    # Opening a FIFO may block, so it must not hold the lock.
    if not flags & WRITE_FLAGS or (S_ISFIFO(entry.mode) and entry.in_upper):
        return posix.open(openable_location(entry), flags, mode)
    with overlay.locked():
        entry = overlay.find(path, dir_fd, follow)
        if entry.mode and is_exclusive:
            raise os_error(errno.EEXIST)
        if not entry.mode and not flags & os.O_CREAT:
            raise os_error(errno.ENOENT)
        if entry.is_directory or S_ISLNK(entry.mode):
            raise os_error(errno.EISDIR if entry.is_directory else errno.ELOOP)
        _copy_up(entry, keep_contents=not flags & os.O_TRUNC, appends=bool(flags & os.O_APPEND))
        return posix.open(entry.upper, flags, mode)


def path_for_writing(path: Any, keep_contents: bool) -> str:
    """The location at which native code may write `path`. `keep_contents` is for a change in place."""
    with overlay.locked():
        entry = overlay.find(path)
        if entry.is_directory:
            overlay.mirror(entry)
        elif not entry.is_special:
            _copy_up(entry, keep_contents)
        return entry.upper


def truncate(path: Any, length: int) -> None:
    if isinstance(path, int):
        posix.ftruncate(path, length)
        return
    descriptor = open_descriptor(path, os.O_WRONLY | (0 if length else os.O_TRUNC))
    try:
        posix.ftruncate(descriptor, length)
    finally:
        posix.close(descriptor)


def wrap_creator(function: Callable[..., None]) -> Callable[..., None]:
    """Wraps a function that creates the path in its first argument, such as `mkdir`."""

    def create(path: Any, *arguments: Any, dir_fd: int | None = None, **options: Any) -> None:
        with overlay.locked():
            function(_new_entry(path, dir_fd).upper, *arguments, **options)

    return create


def symlink(src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
    with overlay.locked():
        posix.symlink(src, _new_entry(dst, dir_fd).upper)


def link(
    src: Any,
    dst: Any,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    follow_symlinks: bool = True,
) -> None:
    with overlay.locked():
        source = _existing_entry(src, src_dir_fd, follow_symlinks)
        if source.is_directory:
            raise os_error(errno.EPERM)
        target = _new_entry(dst, dst_dir_fd)
        if source.in_upper:
            posix.link(source.upper, target.upper, follow_symlinks=False)
        else:  # a real hard link would let writes reach the real file
            overlay.record(target.path, source.real)


def unlink(path: Any, *, dir_fd: int | None = None) -> None:
    with overlay.locked():
        entry = _existing_entry(path, dir_fd)
        if entry.is_directory:
            raise os_error(errno.EISDIR)
        _remove(entry, posix.unlink)


def rmdir(path: Any, *, dir_fd: int | None = None) -> None:
    with overlay.locked():
        entry = _existing_entry(path, dir_fd)
        _require_empty_directory(entry)
        _remove(entry, posix.rmdir)


def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    with overlay.locked():
        source, target = _existing_entry(src, src_dir_fd), _changeable_entry(dst, dst_dir_fd)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + "/"):
            raise os_error(errno.EINVAL)
        if target.mode and source.is_directory:
            _require_empty_directory(target)
        elif target.is_directory:
            raise os_error(errno.EISDIR)
        overlay.mirror_parent(source)
        overlay.mirror_parent(target)
        if source.in_upper:
            _move(source.upper, target.upper)
        elif target.in_upper:
            (posix.rmdir if target.is_directory else posix.unlink)(target.upper)
        if source.real or target.real or not S_ISREG(source.mode):
            overlay.record(target.path, source.real, moved_from=source.path)
        if source.real:
            _record_write(source)
        _record_write(target)


def wrap_metadata_setter(function: Callable[..., None], follows: bool = True) -> Callable[..., None]:
    """Wraps a function such as `chmod` or `utime`. It skips a real file, which is not worth a copy."""

    def set_metadata(path: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(path, int):
            if overlay.is_private(overlay.location_of(path)):
                function(path, *arguments, **options)
            return
        entry = _existing_entry(path, options.pop("dir_fd", None), options.get("follow_symlinks", follows))
        if entry.in_upper:
            function(entry.upper, *arguments, **options)
            if entry.is_directory:  # the runner must be able to remove it
                posix.chmod(entry.upper, posix.stat(entry.upper).st_mode | S_IRWXU)

    return set_metadata


def _changeable_entry(path: Any, dir_fd: int | None, follow: bool = False) -> Entry:
    entry = overlay.find(path, dir_fd, follow)
    if entry.is_special:
        raise os_error(errno.EACCES)
    return entry


def _existing_entry(path: Any, dir_fd: int | None, follow: bool = False) -> Entry:
    entry = _changeable_entry(path, dir_fd, follow)
    if not entry.mode:
        raise os_error(errno.ENOENT)
    return entry


def _new_entry(path: Any, dir_fd: int | None) -> Entry:
    entry = _changeable_entry(path, dir_fd)
    if entry.mode:
        raise os_error(errno.EEXIST)
    overlay.mirror_parent(entry)
    _record_write(entry)
    return entry


def _require_empty_directory(entry: Entry) -> None:
    if not entry.is_directory or overlay.names_in(entry):
        raise os_error(errno.ENOTEMPTY if entry.is_directory else errno.ENOTDIR)


def _remove(entry: Entry, function: Callable[[str], None]) -> None:
    if entry.real:
        # From here on, the parent's listing cannot come from the real directory alone.
        overlay.mirror_parent(entry)
        overlay.record(entry.path, None)
        _record_write(entry)
    if entry.in_upper:
        function(entry.upper)
        if not S_ISREG(entry.mode):
            overlay.record()


def _copy_up(entry: Entry, keep_contents: bool, appends: bool = False) -> None:
    """Prepares a write by copying the real file, if there is one, to the upper layer."""
    overlay.check_quota(entry.path)
    overlay.mirror_parent(entry)
    _record_write(entry)
    if entry.in_upper or not entry.real:
        return
    real = posix.stat(entry.real)
    size = real.st_size if keep_contents else 0
    if size <= _MAX_COPIED_BYTES:
        _copy(entry.real, entry.upper, size)
        return
    recorder.note(f"{entry.path} is too large to copy, so the script sees zeros in place of its content")
    _copy(entry.real, entry.upper, 0)
    if not appends or overlay.fits_quota(size):
        with overlay.quota_lifted():
            truncate(entry.upper, size)


def _copy(source: str, target: str, size: int) -> None:
    """Copies to a temporary name and then renames, because readers take no lock."""
    temporary = os.path.join(os.path.dirname(target), ".rankrun-draft")
    writer = posix.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, posix.stat(source).st_mode | 0o600)
    try:
        if size:
            with open(posix.open(source, os.O_RDONLY), "rb") as reader:
                while posix.sendfile(writer, reader.fileno(), None, size):
                    pass
        posix.rename(temporary, target)
    except OSError:
        posix.unlink(temporary)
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
    # Landlock version 1 allows no rename from one directory to another.
    found = posix.lstat(source)
    if S_ISDIR(found.st_mode):
        os.makedirs(target, exist_ok=True)
        for name in posix.listdir(source):
            _move(f"{source}/{name}", f"{target}/{name}")
        posix.rmdir(source)
        return
    if S_ISLNK(found.st_mode):
        posix.symlink(posix.readlink(source), f"{target}.rankrun-draft")
        posix.rename(f"{target}.rankrun-draft", target)
    else:
        _copy(source, target, found.st_size)
    posix.unlink(source)


def _record_write(entry: Entry) -> None:
    """Lists a path in the report, unless it is a temporary file or in a cache."""
    caches = tuple(os.path.join(os.environ[name], "") for name in _CACHE_VARIABLES if os.environ.get(name))
    is_scratch = overlay.is_private(entry.path) or _SCRATCH_PATHS.search(entry.path)
    if not is_scratch and not entry.path.startswith(caches):
        recorder.redirected(entry.path)
