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
class Raised:
    """An exception that a rank raised.

    `shown` means that the traceback has already reached the console. `caused_at` is an earlier line that
    brought the error about, if one is known, and `deed` says what that line did.
    """

    type: str
    traceback: str
    exit_code: int = 1
    shown: bool = False
    after_stop: bool = False
    caused_at: str = ""
    deed: str = ""


@dataclass(frozen=True)
class RankState:
    """The state of one rank.

    `handling` and `stack` are sampled from a running rank after another rank has failed. `last_words` is the
    end of its standard error, and `hidden_in` is the file that this went to instead of the console.
    `overstayed` means that it raised an exception and then never exited.
    """

    rank: int
    host: str
    pid: int = 0
    returncode: int | None = None
    stopped_by_us: bool = False
    start_error: str = ""
    oom: OomEvidence = "none"
    raised: Raised | None = None
    handling: Raised | None = None
    stack: str = ""
    last_words: str = ""
    hidden_in: str = ""
    overstayed: bool = False

    @property
    def failed(self) -> bool:
        """Whether the rank failed without being stopped by us, or raised an exception and never exited."""
        return self.overstayed or (bool(self.returncode) and not self.stopped_by_us)

    @property
    def finished(self) -> bool:
        return self.returncode == 0 and not self.stopped_by_us

    @cached_property
    def echo(self) -> str:
        """The line which shows that this rank failed only because a peer had gone, if there is one."""
        if self.raised:
            return secondary_error(self.raised.traceback)
        # An exit may come just after a printed error. An abort prints a long native stack after the error.
        lines = self.last_words.strip().splitlines()
        if self.returncode == -signal.SIGABRT:
            return secondary_error("\n".join(lines[-60:]))
        return secondary_error("\n".join(lines[-3:])) if (self.returncode or 0) > 0 else ""
