"""What an agent knows of one rank."""

from dataclasses import dataclass
from typing import Literal

# The kernel's log names the process, or a counter of such kills rose in our cgroup or on the host.
OomEvidence = Literal["none", "on-host", "in-cgroup", "named"]


@dataclass(frozen=True)
class Raised:
    """`shown` means that the traceback has already reached the console."""

    type: str
    traceback: str
    exit_code: int = 1
    shown: bool = False
    after_stop: bool = False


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
