"""Has the kernel refuse network sockets, and what an old Landlock lets through."""

import ctypes
import errno
import os
import struct

from rankrun.rehearsal.worker.sandbox.kernel import forgo_privileges, prctl

# The audit architecture, and the numbers of socket() and truncate().
_MACHINES = {"x86_64": (0xC000003E, 41, 76), "aarch64": (0xC00000B7, 198, 45)}
_IO_URING_SETUP = 425
_UNIX, _NETLINK = 1, 16  # netlink lists the host's own interfaces

_SET_SECCOMP, _MODE_FILTER = 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def deny(network: bool, truncate: bool) -> bool:
    """Returns whether the filter is in force."""
    if not network and not truncate:
        return True
    if os.uname().machine not in _MACHINES or struct.calcsize("P") != 8:
        return False
    architecture, socket_call, truncate_call = _MACHINES[os.uname().machine]
    program = [
        _step(_LOAD, _ARCHITECTURE),
        _step(_JUMP_IF_EQUAL, architecture, skip_if_so=1),
        _step(_RETURN, _FAIL | errno.ENOSYS),
        _step(_LOAD, _NUMBER),
    ]
    if truncate:
        program += _answer(truncate_call, _FAIL | errno.EACCES)
    if network:
        program += [
            *_answer(_IO_URING_SETUP, _FAIL | errno.ENOSYS),  # a ring makes sockets of its own
            _step(_JUMP_IF_EQUAL, socket_call, skip_if_so=1),
            _step(_RETURN, _ALLOW),
            _step(_LOAD, _FIRST_ARGUMENT),
            *_answer(_UNIX, _ALLOW),
            *_answer(_NETLINK, _ALLOW),
            _step(_RETURN, _FAIL | errno.EACCES),
        ]
    program.append(_step(_RETURN, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    return forgo_privileges() and prctl(_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(header))


def _answer(value: int, verdict: int) -> list[bytes]:
    return [_step(_JUMP_IF_EQUAL, value, skip_if_not=1), _step(_RETURN, verdict)]


def _step(operation: int, operand: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_so, skip_if_not, operand)
