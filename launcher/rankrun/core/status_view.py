"""Where the ranks were at one moment, as `status`, `explain` and the HTML page show it."""

from dataclasses import dataclass
from typing import Literal

StepState = Literal["issued", "waiting", "parted"]


@dataclass(frozen=True)
class Frame:
    """`own` frames are the user's, and the others a library's. `text` is the source line, if it was read."""

    file: str
    line: int
    function: str
    text: str = ""
    own: bool = False


@dataclass(frozen=True)
class Step:
    """One collective. Steps of different lanes are the same one if `group` and `position` are equal.

    The ranks disagree at a "parted" step. `site` is the user's line, as "train.py:88".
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
    """Ranks that are in one place, such as "0-3,7". `stack` is innermost last, and `steps` latest last.

    `doing` completes a sentence about them, such as "in all_reduce, for 3 s". The `odd` ones are at fault,
    or hold up the others.
    """

    ranks: str
    hosts: str
    doing: str
    odd: bool = False
    stack: tuple[Frame, ...] = ()
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True)
class StatusView:
    """`taken` is a Unix time. `slowest` is a sentence on the rank that is persistently last, if one is."""

    taken: float
    lanes: tuple[Lane, ...]
    slowest: str = ""
