"""Reads a process's Python stacks with py-spy, and explains why that cannot be done.

py-spy runs with --nonblocking, in which it only reads memory. It never stops or traces the process, so it can
be killed at any moment, and it works beside a debugger. The price is that a read of a busy process may fail.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from typing import Any

from rankrun.core.report import UsageError
from rankrun.inrank.call_sites import is_standard_library, is_user_file

TIMEOUT_SECONDS = 20
# The only local variables whose values are kept, if they are small integers. Any other may be a secret.
RANK_NAMES = ("global_rank", "world_rank", "rank", "process_id")
SIZE_NAMES = ("world_size", "num_processes")
_SPAWN_NAMES = ("i", "nprocs")
_NUMBER = re.compile(r"-?[0-9][0-9.e+-]*")
_CAP_SYS_PTRACE = 19
_YAMA = "/proc/sys/kernel/yama/ptrace_scope"


class UnreadableError(Exception):
    """The stacks of a process cannot be read. The message gives the cause and the fix."""

    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass


@dataclass(frozen=True)
class Dump:
    """The stacks of one process, in the form that the hook sends: [file, line, function], innermost first.

    `numbers` holds the variables that tell a rank, by function and name, and `spawn` those of mp.spawn.
    `fingerprint` is a hash of the main thread's numeric variables, which changes with a step counter.
    """

    stack: list[list[Any]]
    threads: list[dict[str, Any]] = field(default_factory=list)
    numbers: dict[tuple[str, str], int] = field(default_factory=dict)
    spawn: dict[str, int] = field(default_factory=dict)
    fingerprint: int | None = None


def find_py_spy() -> str:
    """Returns py-spy's path. An environment that is not activated, or sudo, leaves it off the PATH."""
    beside = (sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.path.dirname(sys.argv[0]))
    directories = [*filter(os.path.isabs, beside), os.environ.get("PATH", os.defpath)]
    if path := shutil.which("py-spy", path=os.pathsep.join(directories)):
        return path
    raise UsageError(
        "attach reads the ranks' stacks with py-spy, which is neither beside this Python nor on the PATH. "
        f"Install it with: {shlex.quote(sys.executable)} -m pip install 'rankrun[attach]'"
    )


def dump(py_spy: str, pid: int) -> Dump:
    """Returns the stacks of a process. Raises UnreadableError."""
    try:
        return _parse(pid, _run(py_spy, pid, "--locals"))
    except UnreadableError as error:
        if not error.may_pass:
            raise
    return _parse(pid, _run(py_spy, pid))  # variables change faster than frames do


def _run(py_spy: str, pid: int, *options: str) -> bytes:
    argv = [py_spy, "dump", "--nonblocking", "--json", "--full-filenames", *options, "--pid", str(pid)]
    try:
        child = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
    except OSError as error:
        raise UnreadableError(f"{py_spy} cannot be run: {error.strerror}. Install py-spy again.") from error
    try:
        output, errors = child.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise UnreadableError(
            f"py-spy did not answer in {TIMEOUT_SECONDS} s. The process or its Python may be on a file "
            "system that hangs, or be stuck in a driver; look at dmesg."
        ) from None
    finally:
        child.kill()  # without a wait, since it may be stuck in the kernel
    if child.returncode == 0:
        return output
    text = errors.decode(errors="replace")
    if re.search(r"permission denied|not permitted", text, re.IGNORECASE):
        raise UnreadableError(explain_denial(_status_of("self"), _status_of(str(pid)), _ptrace_scope()))
    said = next(iter(re.findall(r"(?m)^Error: (.*)", text) or text.splitlines()), f"exit {child.returncode}")
    raise UnreadableError(
        f"py-spy failed: {said[:200]}. It reads only CPython, and a new release of that needs a new py-spy: "
        "pip install --upgrade py-spy",
        may_pass=True,
    )


def _parse(pid: int, output: bytes) -> Dump:
    try:
        threads = [thread for thread in json.loads(output) if thread["frames"]]
        # Before Python 3.11, py-spy knows no thread's id without stopping it.
        mains = [thread for thread in threads if thread["os_thread_id"] == pid]
        mains += [thread for thread in threads if thread["thread_name"] == "MainThread"]
        main: dict[str, Any] = [*mains, *reversed(threads), {"frames": []}][0]
        others = [_thread(thread) for thread in threads if thread is not main]
        return Dump(_stack(main), others, *_read_variables(main["frames"]))
    except (ValueError, KeyError, TypeError) as error:
        message = "py-spy's output is not the JSON that was expected: pip install --upgrade py-spy"
        raise UnreadableError(message, may_pass=True) from error


def _stack(thread: dict[str, Any]) -> list[list[Any]]:
    return [[f["filename"], max(f["line"], 0), f["name"].rpartition(".")[2]] for f in thread["frames"]]


def _thread(thread: dict[str, Any]) -> dict[str, Any]:
    stack = _stack(thread)
    is_a_daemon = not any(is_user_file(file) for file, _, _ in stack)  # py-spy does not tell
    name = thread["thread_name"] or "unnamed"
    return {"id": thread["os_thread_id"] or 0, "name": name, "stack": stack, "daemon": is_a_daemon}


def _read_variables(
    frames: list[dict[str, Any]],
) -> tuple[dict[tuple[str, str], int], dict[str, int], int | None]:
    numbers, spawn, counters = {}, {}, []
    for frame in (each for each in frames if not is_standard_library(each["filename"])):
        file, function = frame["filename"], frame["name"]
        for name, value in ((each["name"], each["repr"] or "") for each in frame["locals"] or ()):
            if _NUMBER.fullmatch(value):
                counters.append(value)
            if not re.fullmatch(r"[0-9]{1,6}", value):
                continue
            if name in _SPAWN_NAMES and file.endswith("/torch/multiprocessing/spawn.py"):
                spawn[name] = int(value)
            elif name in (*RANK_NAMES, *SIZE_NAMES) and (is_user_file(file) or function.startswith("init")):
                numbers[function, name] = int(value)
    has_variables = any(frame["locals"] is not None for frame in frames)
    return numbers, spawn, hash(tuple(counters)) if has_variables else None


def explain_denial(ours: dict[str, str], theirs: dict[str, str], ptrace_scope: int) -> str:
    """Says why Linux denies us a process's memory, given both /proc/PID/status files and Yama's setting."""
    again = f"sudo {shlex.quote(sys.executable)} -m rankrun attach {theirs.get('Pid', 'PID')}"
    container = (
        "Start the container with --cap-add SYS_PTRACE (in Kubernetes, add SYS_PTRACE to "
        "securityContext.capabilities), or run rankrun attach as root on the container's host."
    )
    user, owner = ours["Uid"].split()[1], theirs.get("Uid", ours["Uid"]).split()[0]
    may_trace_all = int(ours["CapEff"], 16) >> _CAP_SYS_PTRACE & 1
    if ptrace_scope == 3:
        return (
            "kernel.yama.ptrace_scope is 3, which lets nobody read another process until the host reboots. "
            "Start the job with rankrun, whose watch needs no permission."
        )
    if user == "0" and not may_trace_all:
        return f"this shell is root but lacks the capability SYS_PTRACE, as in most containers. {container}"
    if not may_trace_all and owner != user:
        return f"it belongs to another user (uid {owner}). Run this as that user, or run: {again}"
    if not may_trace_all and ptrace_scope:
        allowed = "only its own descendants" if ptrace_scope == 1 else "no other process"
        return (
            f"kernel.yama.ptrace_scope is {ptrace_scope}, so a process without the capability SYS_PTRACE may "
            f"read {allowed}. Run: {again}\nOr allow it until the next reboot: "
            "sudo sysctl kernel.yama.ptrace_scope=0"
        )
    if ours.get("Seccomp") == "2":
        return f"a seccomp filter, as in a container, forbids reading another process. {container}"
    if not may_trace_all:
        return (
            f"it has other groups or capabilities than this shell, or is marked as not dumpable. Run: {again}"
        )
    return "a security module such as AppArmor or SELinux forbids it, or it is outside this user namespace."


def _status_of(process: str) -> dict[str, str]:
    try:
        with open(f"/proc/{process}/status", errors="replace") as file:
            return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
    except OSError:  # it has ended
        return {}


def _ptrace_scope() -> int:
    try:
        with open(_YAMA) as file:
            return int(file.read())
    except OSError:  # the kernel has no Yama
        return 0
