"""Puts the shadow's functions in place of Python's own."""

import builtins
import io
import os
import posix
import sys
from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType, SimpleNamespace
from typing import Any

from rankrun.rehearsal.worker.sandbox import overlay, reading, writing

_open, _FileIO = io.open, io.FileIO

# These keep references of their own, if they were imported before the rehearsal began.
_EARLY_BINDERS = ("bz2", "glob", "lzma", "pathlib", "shutil", "tarfile", "tempfile", "tokenize")
_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


class _StandIn:
    """Like a built-in function, it does not become a method when a class holds it."""

    def __init__(self, original: Any, function: Callable[..., Any], module: str) -> None:
        update_wrapper(self, original)
        self._function, self._name, self.__module__ = function, str(original.__name__), module

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        try:
            return self._function(*arguments, **options)
        except OSError as error:
            paths = [os.fspath(one) for one in arguments[:2] if isinstance(one, str | bytes | os.PathLike)]
            if paths and error.errno:
                error.filename = paths[0]
                if self._name in ("link", "rename", "replace", "symlink"):
                    error.filename2 = paths[-1]
            raise

    def __reduce__(self) -> str:
        return self._name


def install() -> None:
    stand_ins: dict[int, _StandIn] = {}
    for name, function in _functions_of_os().items():
        original = getattr(posix, name)
        stand_ins[id(original)] = stand_in = _StandIn(original, function, "os")
        setattr(os, name, stand_in)
        for able in _ABILITIES:
            if original in able:
                able.add(stand_in)
    stand_ins[id(_open)] = vars(builtins)["open"] = vars(io)["open"] = _StandIn(_open, _open_file, "io")
    vars(io).update(FileIO=FileIO, open_code=lambda path: _open_file(path, "rb"))
    for name in _EARLY_BINDERS:
        if name in sys.modules:
            _rebind(sys.modules[name], name, stand_ins)
    _divert_imports()


def _functions_of_os() -> dict[str, Callable[..., Any]]:
    described = ("chmod", "chown", "fchmod", "fchown", "utime", "setxattr", "removexattr")
    return {
        "access": reading.access,
        "chdir": reading.chdir,
        "getcwd": reading.getcwd,
        "getcwdb": lambda: os.fsencode(reading.getcwd()),
        "listdir": reading.listdir,
        "lstat": reading.lstat,
        "readlink": reading.looking(posix.readlink, follows=False),
        "scandir": reading.scandir,
        "stat": reading.stat,
        "lchown": writing.describing(posix.lchown, follows=False),
        "link": writing.link,
        "open": writing.open_descriptor,
        "remove": writing.unlink,
        "rename": writing.rename,
        "replace": writing.rename,
        "rmdir": writing.rmdir,
        "symlink": writing.symlink,
        "truncate": writing.truncate,
        "unlink": writing.unlink,
        **{
            name: reading.looking(getattr(posix, name))
            for name in ("getxattr", "listxattr", "pathconf", "statvfs")
        },
        **{name: writing.creating(getattr(posix, name)) for name in ("mkdir", "mkfifo", "mknod")},
        **{name: writing.describing(getattr(posix, name)) for name in described},
    }


def _opener(path: Any, flags: int) -> int:
    return writing.open_descriptor(path, flags, 0o666)


def _open_file(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    return _open(file, mode, buffering, encoding, errors, newline, closefd, opener or _opener)


class _AnyFileIO(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _FileIO) if cls is FileIO else super().__instancecheck__(instance)


class FileIO(io.FileIO, metaclass=_AnyFileIO):  # type: ignore[metaclass]
    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


def _rebind(owner: Any, module: str, stand_ins: dict[int, _StandIn]) -> None:
    for name, value in list(vars(owner).items()):
        function = value.__func__ if isinstance(value, staticmethod) else value
        if id(function) in stand_ins:
            setattr(owner, name, stand_ins[id(function)])
        elif isinstance(function, FunctionType) and function.__defaults__:
            function.__defaults__ = tuple(stand_ins.get(id(one), one) for one in function.__defaults__)
        elif isinstance(value, type) and value.__module__ == module and not isinstance(owner, type):
            _rebind(value, module, stand_ins)


def _divert_imports() -> None:
    """The import system goes to `posix` and `_io` directly."""
    machinery = vars(sys.modules["_frozen_importlib_external"])
    functions = vars(posix) | _functions_of_os() | {"stat": _stat_of_latest}
    machinery["_os"] = SimpleNamespace(**functions)
    machinery["_io"] = SimpleNamespace(
        **vars(machinery["_io"]) | {"FileIO": FileIO, "open_code": io.open_code}
    )


def _stat_of_latest(path: str) -> os.stat_result:
    """A finder lists a folder again only when its time has changed, which the real folder's never does."""
    entry = overlay.find(path)
    return posix.stat(entry.shadow if entry.is_written else entry.location)
