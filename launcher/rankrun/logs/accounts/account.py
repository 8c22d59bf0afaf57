"""One story that the clues tell."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from rankrun.logs.clues import Clue


@dataclass
class Account:
    """A finding in the making. `clues` are those that it tells of, and the first is quoted."""

    code: str
    headline: str
    clues: Sequence[Clue]
    fix: str
    ranks: Collection[int] = ()
    rows: list[str] = field(default_factory=list)
    hosts: Collection[str] = ()
