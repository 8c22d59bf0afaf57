"""Lets `os.fsync` succeed on a rank's standard output and error, as it does under torchrun with a file.

Under rankrun these streams are pipes, on which fsync fails. Giving the rank a file for the launcher to tail
is no solution: output would be lost whenever something reopens /dev/stdout and so truncates it, and the file
would grow for as long as the launcher lags.
"""

import errno
import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Sync:
    """A wrapper of `os.fsync` or `os.fdatasync`.

    It is a class so that, like the built-in function, it can be pickled and does not become a method when it
    is stored in a class.
    """

    def __init__(self, sync: "Any") -> None:
        self.__wrapped__, self.__name__, self.__doc__ = sync, sync.__name__, sync.__doc__
        self.__qualname__, self.__module__ = sync.__name__, "os"

    def __call__(self, fd: "Any") -> None:
        try:
            self.__wrapped__(fd)
        except OSError as error:
            if error.errno != errno.EINVAL or not _is_relayed(fd if isinstance(fd, int) else fd.fileno()):
                raise

    def __reduce__(self) -> str:
        return str(self.__name__)


def install() -> None:
    for name in {"fsync", "fdatasync"}.intersection(vars(os)):
        setattr(os, name, _Sync(getattr(os, name)))


def _is_relayed(descriptor: int) -> bool:
    is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    return is_pipe and any(os.path.sameopenfile(descriptor, stream) for stream in (1, 2))
