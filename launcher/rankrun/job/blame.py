"""Tells a node that keeps failing from a script that keeps failing on whichever node has certain ranks."""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from rankrun_preflight.findings import Finding

_N = TypeVar("_N", bound=Hashable)

# A node is a suspect once it alone was at fault in this many of the latest failures.
BLAMES, _LATEST_FAILURES = 2, 3


class BlameRecord(Generic[_N]):
    """The nodes at fault in the latest failures. `suspects` holds the failure that each is suspected of."""

    def __init__(self) -> None:
        self.suspects: dict[_N, Finding] = {}
        self._latest: deque[_N | None] = deque(maxlen=_LATEST_FAILURES)
        self._of_the_script: list[Finding] = []

    def acquit(self, node: _N | None, failure: Finding) -> list[_N]:
        """Returns the suspects whose failure has followed their ranks to this other node, and clears them."""
        cleared = [
            suspect for suspect, own in self.suspects.items() if suspect != node and _is_alike(own, failure)
        ]
        for suspect in cleared:
            self._of_the_script.append(self.suspects.pop(suspect))
            self._latest.clear()
        return cleared

    def add(self, node: _N | None, failure: Finding) -> bool:
        """Records a failure, with the one node at fault if there is one. Returns whether it is a suspect."""
        if any(_is_alike(known, failure) for known in self._of_the_script):
            node = None
        self._latest.append(node)
        if node is None or self._latest.count(node) < BLAMES:
            return False
        self.suspects[node] = failure
        return True


def _is_alike(one: Finding, other: Finding) -> bool:
    is_same_place = (one.code, one.locations[:1]) == (other.code, other.locations[:1])
    return is_same_place and not set(one.ranks).isdisjoint(other.ranks)
