"""The functions of `os` that look at files, answered from the shadow."""

import errno
import os
import posix
import stat as modes
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from rankrun.rehearsal.worker.sandbox import overlay


def readable(path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
    """Where the kernel finds what the script means by a path."""
    if isinstance(path, int):
        return path
    entry = overlay.find(path, dir_fd, follow)
    return path if entry.is_plain else like(path, enterable(entry))


def like(path: Any, text: str) -> Any:
    return os.fsencode(text) if isinstance(os.fspath(path), bytes) else text


def looking(function: Callable[..., Any], follows: bool = True) -> Callable[..., Any]:
    def look(path: Any, *arguments: Any, **options: Any) -> Any:
        location = readable(path, options.get("dir_fd"), options.get("follow_symlinks", follows))
        return function(location, *arguments, **options)

    return look


stat, lstat = looking(posix.stat), looking(posix.lstat, follows=False)


def access(path: Any, mode: int, **options: Any) -> bool:
    try:
        return bool(looking(posix.access)(path, mode, **options))
    except OSError:
        return False


def getcwd() -> str:
    return overlay.as_known(posix.getcwd())


def enterable(folder: overlay.Entry) -> str:
    """For a descriptor or the working directory: a location that gives the script's path back."""
    if folder.is_folder and folder.real != folder.path:
        overlay.mirror(folder)
        return folder.shadow
    return folder.location


def chdir(path: Any) -> None:
    posix.chdir(path if isinstance(path, int) else enterable(overlay.find(path)))


def listdir(path: Any = None) -> list[Any]:
    path = "." if path is None else path
    folder = _changed_folder(path)
    if folder is None:
        return posix.listdir(path)
    return [name if isinstance(path, int) else like(path, name) for name in overlay.names_in(folder)]


def scandir(path: Any = None) -> Any:
    path = "." if path is None else path
    if _changed_folder(path) is None:
        return posix.scandir(path)
    return _Scan(_Found(path, name) for name in listdir(path))


def _changed_folder(path: Any) -> overlay.Entry | None:
    folder = overlay.find(".", path) if isinstance(path, int) else overlay.find(path)
    if folder.is_kernels or (folder.is_plain and not folder.is_written):
        return None
    if not folder.is_folder:
        raise overlay.failure(errno.ENOTDIR if folder.mode else errno.ENOENT, path)
    return folder


class _Scan:
    def __init__(self, entries: Iterator["_Found"]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Scan":
        return self

    def __next__(self) -> "_Found":
        return next(self._entries)

    def __enter__(self) -> "_Scan":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _Found:
    """An os.DirEntry, which Python code cannot make."""

    def __init__(self, folder: Any, name: Any) -> None:
        self._dir_fd = folder if isinstance(folder, int) else None
        self.name, self.path = name, name if isinstance(folder, int) else os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        return stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return int(self.stat(follow_symlinks=False).st_ino)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return modes.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return modes.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return modes.S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False

    def _mode(self, follow: bool) -> int:
        with suppress(FileNotFoundError):
            return int(self.stat(follow_symlinks=follow).st_mode)
        return 0
