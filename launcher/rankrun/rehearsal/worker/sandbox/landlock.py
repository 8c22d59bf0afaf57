"""Has the kernel refuse every write outside the rehearsal's folder, and signals to other processes."""

import ctypes
import os
import struct
from contextlib import suppress

from rankrun.rehearsal.worker.sandbox.kernel import forgo_privileges, libc

GUARDS_TRUNCATE = 3
_KNOWS_REFER, _SCOPES_SIGNALS = 2, 6

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = (1 << bit for bit in (1, 5, 8, 13, 14))
_REMOVE_AND_MAKE_ANYTHING = sum(1 << bit for bit in range(4, 13))
_SIGNALS = 2

# Threads name themselves through /proc/self.
_HARMLESS = (
    "/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/pts /proc/self".split()
)


def version() -> int:
    return max(0, _call(_CREATE_RULESET, None, 0, _ASK_VERSION))


def restrict_writes_to(folder: str) -> int:
    """Returns the version of Landlock that is now in force, or 0."""
    known = version()
    if not known:
        return 0
    handled = _WRITE_FILE | _REMOVE_AND_MAKE_ANYTHING
    handled |= (_REFER if known >= _KNOWS_REFER else 0) | (_TRUNCATE if known >= GUARDS_TRUNCATE else 0)
    attributes = struct.pack("QQQ", handled, 0, _SIGNALS if known >= _SCOPES_SIGNALS else 0)
    ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    if ruleset < 0:
        return 0
    try:
        _allow(ruleset, folder, handled)
        # The C library keeps semaphores and shared memory here, and nowhere else.
        _allow(ruleset, "/dev/shm", handled & (_WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE))
        for path in _HARMLESS:
            _allow(ruleset, path, _WRITE_FILE)
        return known if forgo_privileges() and _call(_RESTRICT_SELF, ruleset, 0) == 0 else 0
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):
        descriptor = os.open(path, os.O_PATH)
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)


def _call(*arguments: int | bytes | None) -> int:
    return int(libc.syscall(*(ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)))
