"""The calls to the kernel that Python lacks."""

import ctypes
import signal

libc = ctypes.CDLL(None)

_SET_PARENT_DEATH_SIGNAL, _SET_NO_NEW_PRIVS = 1, 38


def prctl(option: int, first: int, second: int = 0) -> bool:
    return bool(libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))) == 0)


def forgo_privileges() -> bool:
    """What lets an ordinary user restrict a process. It also disarms sudo."""
    return prctl(_SET_NO_NEW_PRIVS, 1)


def die_with_the_parent() -> None:
    prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
