"""What an agent knows of one rank."""

import signal
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from rankrun.core.tracebacks import echo_line

# The kernel's log names the process, or a counter of such kills rose in our cgroup or on the host.
OomEvidence = Literal["none", "on-host", "in-cgroup", "named"]


@dataclass(frozen=True)
class Raised:
    """`shown` means that the traceback has already reached the console.

    `caused_at` is an earlier line whose `deed` brought the error about, if one is known.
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
    """`handling` and `stack` are a glimpse of a living rank, taken when another had failed.

    `last_words` is the end of its standard error; `hidden_in` says where that went, if not to the console.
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
        """It ended badly, by itself, or raised and then never ended."""
        return self.overstayed or (bool(self.returncode) and not self.stopped_by_us)

    @property
    def finished(self) -> bool:
        return self.returncode == 0 and not self.stopped_by_us

    @cached_property
    def echo(self) -> str:
        """The line that shows its trouble to be a mere echo of a peer's, if there is one."""
        if self.raised:
            return echo_line(self.raised.traceback)
        # An exit may follow a printed error, and an abort the long native stack of one.
        lines = self.last_words.strip().splitlines()
        if self.returncode == -signal.SIGABRT:
            return echo_line("\n".join(lines[-60:]))
        return echo_line("\n".join(lines[-3:])) if (self.returncode or 0) > 0 else ""
