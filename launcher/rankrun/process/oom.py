"""Tells whether the kernel killed a process for memory."""

import os
import re
from pathlib import Path

from rankrun.diagnose.facts import OomEvidence

_COUNTER = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)
_VICTIM = re.compile(rb"Killed process (\d+) ")
_HOST_COUNTER = Path("/proc/vmstat")


class OomWitness:
    """Create it before the processes start."""

    def __init__(self) -> None:
        self._baseline = {path: _kills(path) for path in [_HOST_COUNTER, *_cgroup_counters()]}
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
        risen = [path for path, before in self._baseline.items() if _kills(path) > before]
        if any(path != _HOST_COUNTER for path in risen):
            return "in-cgroup"
        return "on-host" if risen else "none"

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


def _kills(counter: Path) -> int:
    try:
        match = _COUNTER.search(counter.read_text())
    except OSError:
        return 0
    return int(match[1]) if match else 0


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
