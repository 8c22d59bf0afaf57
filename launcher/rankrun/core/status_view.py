"""Where the ranks were at one moment, as `rankrun status`, `rankrun explain` and the HTML page show it.

The field names and the values of `StepState` are released: they appear in a run directory's scene.json and in
the output of `rankrun status --json`.
"""

from dataclasses import dataclass
from typing import Literal

StepState = Literal["issued", "waiting", "parted"]


@dataclass(frozen=True)
class Frame:
    """One frame of a stack.

    `own` marks the user's code, and `text` is the source line if it could be read.
    """

    file: str
    line: int
    function: str
    text: str = ""
    own: bool = False


@dataclass(frozen=True)
class Step:
    """One collective in a lane. Steps in different lanes match if `group` and `position` are equal.

    The state "parted" marks the divergence point, where the ranks disagree. `site` is the user's line, such
    as "train.py:88".
    """

    group: str
    position: int
    operation: str
    detail: str
    site: str
    seconds_ago: float
    state: StepState = "issued"


@dataclass(frozen=True)
class Lane:
    """A set of ranks, such as "0-3,7", that are doing the same thing with the same stack.

    `doing` describes their activity, such as "in all_reduce, for 3 s". `odd` marks ranks that are at fault or
    are holding up the others. `stack` has the innermost frame last, and `steps` has the latest call last.
    A lane with a `task`, such as "a DataLoader worker", shows that thread or child process of its ranks.
    """

    ranks: str
    hosts: str
    doing: str
    odd: bool = False
    stack: tuple[Frame, ...] = ()
    steps: tuple[Step, ...] = ()
    task: str = ""


@dataclass(frozen=True)
class StatusView:
    """All lanes at the Unix time `taken`. `slowest` is a sentence about a persistent straggler, if any."""

    taken: float
    lanes: tuple[Lane, ...]
    slowest: str = ""
