"""What an agent knows about one rank: whether it is running, and how it ended."""

import signal
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from rankrun.core.tracebacks import secondary_error

# The evidence that the kernel's OOM killer ended a rank: the count of OOM kills rose on the host or in the
# job's cgroup, or the kernel's log named the process.
OomEvidence = Literal["none", "on-host", "in-cgroup", "named"]


@dataclass(frozen=True)
class RaisedException:
    """An exception that a rank raised.

    `shown` means that the traceback has already reached the console. `caused_at` is an earlier line that
    brought the error about, if one is known, and `cause_description` says what that line did.
    """

    type: str
    traceback: str
    exit_code: int = 1
    shown: bool = False
    after_stop: bool = False
    caused_at: str = ""
    cause_description: str = ""


@dataclass(frozen=True)
class RankState:
    """The state of one rank.

    `handling` and `stack` are sampled from a running rank after another rank has failed. `stderr_tail` is the
    end of its standard error, and `stderr_file` is the file that this went to instead of the console.
    `hung_after_error` means that it raised an exception and then never exited.

    `spawned` holds the processes of this rank that have a rank of their own in a world. Among them, the one
    that `is_primary` is this rank's own, and one that `ended_abruptly` has an unknown exit status.
    `last_call` is the site of a failed one's last collective. A rank that `is_launcher` only started others.
    """

    rank: int
    host: str
    pid: int = 0
    returncode: int | None = None
    unhandled_signal: int = 0  # the last one that was not forwarded, since it would have been fatal
    stopped_by_us: bool = False
    start_error: str = ""
    oom: OomEvidence = "none"
    raised: RaisedException | None = None
    handling: RaisedException | None = None
    stack: str = ""
    stderr_tail: str = ""
    stderr_file: str = ""
    hung_after_error: bool = False
    spawned: tuple["RankState", ...] = ()
    is_primary: bool = False
    is_launcher: bool = False
    is_command: bool = False  # that of `rankrun wrap`, which is no rank
    ended_abruptly: bool = False
    last_call: str = ""

    @property
    def failed(self) -> bool:
        """Whether the rank failed without being stopped by us, or raised an exception and never exited."""
        return self.hung_after_error or (bool(self.returncode) and not self.stopped_by_us)

    @property
    def finished(self) -> bool:
        return self.returncode == 0 and not self.stopped_by_us

    @cached_property
    def secondary_error(self) -> str:
        """The line which shows that this rank failed only because a peer had gone, if there is one."""
        if self.raised:
            return secondary_error(self.raised.traceback)
        # An exit may come just after a printed error. An abort prints a long native stack after the error.
        lines = self.stderr_tail.strip().splitlines()
        if self.returncode == -signal.SIGABRT:
            return secondary_error("\n".join(lines[-60:]))
        return secondary_error("\n".join(lines[-3:])) if (self.returncode or 0) > 0 else ""
