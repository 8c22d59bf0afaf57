"""What Linux tells of a process's threads: their use of the CPU, and the system call that they block in.

Reading these files does not wake or interrupt a thread. Whatever cannot be read is reported as empty.
"""

import os
import platform
from typing import NamedTuple

from rankrun.core.snapshots import SystemCall

# The system calls that a thread may block in, with their numbers on x86-64 and on arm64.
_SYSTEM_CALLS: dict[SystemCall, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "read": ((0, 17, 19, 217, 295), (61, 63, 65, 67, 69)),
    "write": ((1, 18, 20, 74, 75, 296), (64, 66, 68, 70, 82, 83)),
    "open": ((257, 262, 332, 437), (56, 79, 291, 437)),
    "lock": ((72, 73), (25, 32)),
    "network": ((42, 43, 44, 45, 46, 47, 288), (202, 203, 206, 207, 211, 212, 242)),
    "child": ((61, 247), (95, 260)),
    "sleep": ((35, 230), (101, 115)),
    "futex": ((202,), (98,)),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_BY_NUMBER = {
    str(number): call
    for call, numbers in _SYSTEM_CALLS.items()
    for number in (() if _COLUMN is None else numbers[_COLUMN])
}
_MAX_PATH = 300
_IS_EXITING = 4  # the kernel's flag PF_EXITING


class Usage(NamedTuple):
    """A thread's seconds on a CPU and in the queue for one, and how many times it got one."""

    cpu: float = 0.0
    queued: float = 0.0
    turns: int = 0

    def since(self, earlier: "Usage") -> "Usage":
        return Usage(self.cpu - earlier.cpu, self.queued - earlier.queued, self.turns - earlier.turns)


def usage(pid: int, thread: int) -> Usage:
    counters = _read(pid, thread, "schedstat").split()
    if len(counters) == 3 and counters[0] != "0":
        return Usage(int(counters[0]) / 1e9, int(counters[1]) / 1e9, int(counters[2]))
    fields = _status_fields(pid, thread)  # not every kernel keeps the scheduler's statistics
    return Usage(sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK"))


def bytes_moved(pid: int, thread: int) -> int:
    """Returns how much a thread has read and written. Linux does not count `recv` and `send`."""
    return sum(map(int, _read(pid, thread, "io").split()[1:4:2]))


def state(pid: int) -> str:
    """Returns the letter that `ps` shows, such as "T" for a stopped process."""
    return "".join(_status_fields(pid, pid)[:1])


def is_running(pid: int) -> bool:
    fields = _status_fields(pid, pid)
    return bool(fields) and not int(fields[6]) & _IS_EXITING


def returncode(pid: int) -> int | None:
    """Returns the exit status of a process that has ended, until its parent has collected it."""
    fields = _status_fields(pid, pid)
    if len(fields) < 50 or not int(fields[6]) & _IS_EXITING:
        return None
    return os.waitstatus_to_exitcode(int(fields[49]))


def name(pid: int, thread: int) -> str:
    return _read(pid, thread, "comm").strip()


def command_line(pid: int) -> str:
    return _read(pid, pid, "cmdline").replace("\0", " ")


def family(pid: int) -> dict[int, list[int]]:
    """Returns the threads of a process and of each of its descendants, parents first."""
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        return {member: _threads(member) for member in (pid, *_descendants(pid))}
    found = {pid: _threads(pid)}
    for thread in found[pid]:
        for child in _read(pid, thread, "children").split():
            found |= family(int(child))
    return found


def system_call(pid: int, thread: int) -> tuple[SystemCall, str]:
    """Returns the kind of call that a thread is blocked in, and the file that the call names."""
    number, *arguments = _read(pid, thread, "syscall").split() or [""]
    call = _BY_NUMBER.get(number, "")
    if call == "open":
        return call, _text_at(pid, int(arguments[1], 16))
    if call not in ("read", "write", "lock"):
        return call or ("disk" if _status_fields(pid, thread)[:1] == ["D"] else ""), ""
    descriptor = int(arguments[0], 16)
    file = _file_of(pid, descriptor)
    if call == "read" and (descriptor == 0 or file.startswith(("/dev/tty", "/dev/pts/"))):
        return "input", ""
    if call == "write" and descriptor in (1, 2) and file.startswith(("pipe:", "/dev/pts/")):
        return "output", ""
    if file.startswith("socket:"):
        return "network", ""
    return call, "a pipe" if file.startswith("pipe:") else file


def _threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _descendants(pid: int) -> list[int]:
    import psutil

    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def _status_fields(pid: int, thread: int) -> list[str]:
    return _read(pid, thread, "stat").rpartition(") ")[2].split()


def _file_of(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def _text_at(pid: int, address: int) -> str:
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            text = os.pread(memory.fileno(), _MAX_PATH, address).partition(b"\0")[0].decode(errors="replace")
    except (OSError, OverflowError):
        return ""
    return text if text.isprintable() else ""


def _read(pid: int, thread: int, file: str) -> str:
    try:
        with open(f"/proc/{pid}/task/{thread}/{file}", "rb", buffering=0) as opened:
            return opened.readall().decode(errors="replace")
    except OSError:  # the thread has ended, or belongs to another user
        return ""
