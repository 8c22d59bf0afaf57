"""The sandbox's kernel layer: prctl, Landlock and seccomp, called through ctypes."""

import ctypes
import errno
import os
import signal
import struct
from contextlib import suppress

_libc = ctypes.CDLL(None)

_SET_PARENT_DEATH_SIGNAL, _SET_NO_NEW_PRIVS = 1, 38


def _prctl(option: int, first: int, second: int = 0) -> bool:
    return bool(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))) == 0)


def _set_no_new_privs() -> bool:
    """Lets an unprivileged user restrict this process. It also stops sudo from working."""
    return _prctl(_SET_NO_NEW_PRIVS, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


# --- Landlock: no writes outside the rehearsal's directory, and no signals to other processes ---


# The first ABI versions with each feature.
LANDLOCK_WITH_TRUNCATE = 3
_LANDLOCK_WITH_REFER, _LANDLOCK_WITH_SIGNAL_SCOPE = 2, 6

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = (1 << bit for bit in (1, 5, 8, 13, 14))
_REMOVE_AND_MAKE_ANYTHING = sum(1 << bit for bit in range(4, 13))
_SIGNALS = 2

# /proc/self is here because threads set their names through it.
_WRITABLE_SPECIAL_FILES = (
    "/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/pts /proc/self".split()
)


def landlock_version() -> int:
    """The kernel's Landlock ABI version, or 0 if it has none."""
    return max(0, _syscall(_CREATE_RULESET, None, 0, _ASK_VERSION))


def restrict_writes_to(directory: str) -> int:
    """Denies writes outside `directory`. Returns the Landlock version that is in force, or 0."""
    version = landlock_version()
    if not version:
        return 0
    handled = _WRITE_FILE | _REMOVE_AND_MAKE_ANYTHING
    if version >= _LANDLOCK_WITH_REFER:
        handled |= _REFER
    if version >= LANDLOCK_WITH_TRUNCATE:
        handled |= _TRUNCATE
    attributes = struct.pack("QQQ", handled, 0, _SIGNALS if version >= _LANDLOCK_WITH_SIGNAL_SCOPE else 0)
    ruleset = _syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    if ruleset < 0:
        return 0
    try:
        _add_rule(ruleset, directory, handled)
        # libc keeps semaphores and shared memory here, and cannot be told to use another place.
        _add_rule(ruleset, "/dev/shm", handled & (_WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE))
        for path in _WRITABLE_SPECIAL_FILES:
            _add_rule(ruleset, path, _WRITE_FILE)
        return version if _set_no_new_privs() and _syscall(_RESTRICT_SELF, ruleset, 0) == 0 else 0
    finally:
        os.close(ruleset)


def _add_rule(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):  # a path that this machine lacks needs no rule
        descriptor = os.open(path, os.O_PATH)
        _syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)


def _syscall(*arguments: int | bytes | None) -> int:
    return int(_libc.syscall(*(ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)))


# --- seccomp: no internet sockets, and no truncate() where Landlock is too old to deny it ---


# For each machine: its audit architecture, and the system call numbers of socket() and truncate().
_MACHINES = {"x86_64": (0xC000003E, 41, 76), "aarch64": (0xC00000B7, 198, 45)}
_IO_URING_SETUP = 425
_UNIX, _NETLINK = 1, 16  # netlink is how a program lists the host's own interfaces

_SET_SECCOMP, _MODE_FILTER = 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def install_seccomp_filter(network: bool, truncate: bool) -> bool:
    """Denies internet sockets, truncate(), or both. Returns whether that is in force."""
    if not network and not truncate:
        return True
    if os.uname().machine not in _MACHINES or struct.calcsize("P") != 8:
        return False
    architecture, socket_call, truncate_call = _MACHINES[os.uname().machine]
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        _instruction(_JUMP_IF_EQUAL, architecture, skip_if_true=1),
        _instruction(_RETURN, _FAIL | errno.ENOSYS),
        _instruction(_LOAD, _NUMBER),
    ]
    if truncate:
        program += _return_if_equal(truncate_call, _FAIL | errno.EACCES)
    if network:
        program += [
            *_return_if_equal(_IO_URING_SETUP, _FAIL | errno.ENOSYS),  # io_uring can create sockets too
            _instruction(_JUMP_IF_EQUAL, socket_call, skip_if_true=1),
            _instruction(_RETURN, _ALLOW),
            _instruction(_LOAD, _FIRST_ARGUMENT),
            *_return_if_equal(_UNIX, _ALLOW),
            *_return_if_equal(_NETLINK, _ALLOW),
            _instruction(_RETURN, _FAIL | errno.EACCES),
        ]
    program.append(_instruction(_RETURN, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    return _set_no_new_privs() and _prctl(_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(header))


def _return_if_equal(value: int, verdict: int) -> list[bytes]:
    return [_instruction(_JUMP_IF_EQUAL, value, skip_if_false=1), _instruction(_RETURN, verdict)]


def _instruction(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)
