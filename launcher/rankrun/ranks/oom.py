"""Tells whether the kernel killed a process for memory."""

import os
import re
from pathlib import Path

from rankrun.core.rank_state import OomEvidence

_COUNTER = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)
_VICTIM = re.compile(rb"Killed process (\d+) ")
_HOST_COUNTER = Path("/proc/vmstat")
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of Linux


class OomWitness:
    """Create it before the processes start."""

    def __init__(self) -> None:
        counters = [_HOST_COUNTER, *_cgroup_counters()]
        self._baseline = {path: n for path in counters if (n := _kills(path)) is not None}
        self._victims: set[int] = set()
        self._kernel_log: int | None = None
        try:
            self._kernel_log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._kernel_log, 0, os.SEEK_END)
        except OSError:  # most users may not read it
            self.close()

    def evidence(self, pid: int) -> OomEvidence:
        """For a process that died of a SIGKILL that we did not send."""
        self._read_kernel_log()
        if pid in self._victims:
            return "named"
        if self._victims and _has_the_kernels_pids():  # it was another's turn
            return "none"
        risen = [path for path, before in self._baseline.items() if (_kills(path) or 0) > before]
        if any(path != _HOST_COUNTER for path in risen):
            return "in-cgroup"
        # A cgroup counts each such kill of its processes, whichever limit was met.
        return "on-host" if risen and len(self._baseline) == 1 else "none"

    def close(self) -> None:
        if self._kernel_log is not None:
            os.close(self._kernel_log)
            self._kernel_log = None

    def _read_kernel_log(self) -> None:
        while self._kernel_log is not None:
            try:
                record = os.read(self._kernel_log, 8192)
            except BrokenPipeError:  # the log wrapped; reading resumes at its oldest record
                continue
            except OSError:
                return
            if not record:
                return
            self._victims.update(int(pid) for pid in _VICTIM.findall(record))


def _kills(counter: Path) -> int | None:
    try:
        match = _COUNTER.search(counter.read_text())
    except OSError:
        return None
    return int(match[1]) if match else None


def _has_the_kernels_pids() -> bool:
    """In a container, the log gives a process another number than we know it by."""
    try:
        return os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE
    except OSError:
        return False


def _cgroup_counters() -> list[Path]:
    try:
        memberships = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    counters = []
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if not controllers:
            counters.append(Path(f"/sys/fs/cgroup{group}/memory.events"))
        elif "memory" in controllers.split(","):
            # In a container, the group's own folder is mounted as the root.
            counters += [Path(f"/sys/fs/cgroup/memory{place}/memory.oom_control") for place in (group, "")]
    return counters
