"""Cuts a long loop short, by the same number of turns on every rank, so that the code after it is reached."""

import itertools
import time
from collections import Counter
from typing import Any

from rankrun.rehearsal.worker import journal

# A loop that is cheap goes on for this long, since some faults wait for a later step.
_SECONDS_WITH_STEPS = 2
# One without optimizer steps: evaluation, or generation. Gradients that accumulate get longer.
_SECONDS_WITHOUT, _SECONDS_ACCUMULATING, _LEAST_TURNS = 4, 30, 4
_MOST_EXTRA_TURNS = 8

_begun: Counter[str] = Counter()
ending: set[str] = set()  # the sites of loops that have been cut, and make their last turns


class Loop:
    """Stands in for a loop's iterator, or with `...` for a while loop. Rank 0 decides, and the others follow.

    It `may_leave` by a break or a return, so that its length says nothing of when it would have ended.
    """

    __slots__ = ("_before", "_cut", "_iterator", "_led", "_may_leave", "_name", "_over", "_site", "_start",
                 "_ticks", "_turns", "_turns_left", "_working_turns")  # fmt: skip

    def __init__(self, over: Any, site: str, may_leave: bool) -> None:
        self._name = ""  # once it has done something that is worth cutting short
        self._cut: dict[str, Any] = {}
        self._iterator = itertools.repeat(True) if over is ... else iter(over)
        self._over, self._site, self._may_leave = over, site, may_leave
        if type(over).__module__.startswith("tqdm") and isinstance(getattr(over, "iterable", None), range):
            self._over = over.iterable  # often only rank 0 has the bar
        self._ticks, self._before, self._start = journal.ticks, journal.done.copy(), time.monotonic()
        self._turns = self._working_turns = 0
        self._turns_left: int | None = None
        self._led = journal.role.rank != 0

    def __iter__(self) -> "Loop":
        return self

    def __next__(self) -> Any:
        if self._turns_left is None and self._ticks != journal.ticks:
            self._ticks = journal.ticks
            self._consider()
        if self._turns_left is not None:
            if self._turns_left == 0:
                self._tell_of_the_cut()
                raise StopIteration
            self._turns_left -= 1
        self._turns += 1
        return next(self._iterator)

    def goes_on(self) -> bool:
        return bool(next(self, False))

    def __del__(self) -> None:
        self._tell_of_the_cut()
        if self._name and self._turns_left is None and journal.role.rank == 0:
            journal.write("turn", key=f"{self._name} {self._working_turns + 1}", over=True)

    def _consider(self) -> None:
        did = Counter(journal.done) - Counter(self._before)
        # A loop of collectives over anything but numbers is likely to be over a model's parts.
        if not (did["steps"] or did["passes"] or self._over is ... or isinstance(self._over, range)):
            return
        if not self._name:
            # One function may train on all ranks, and evaluate on one.
            _begun[kind := f"{self._site} {'together' if did['collectives'] else 'alone'}"] += 1
            self._name = f"{kind} {_begun[kind]}"
        self._working_turns += 1
        key = f"{self._name} {self._working_turns}"
        decision = journal.from_peer(0, key) if self._led else None
        if decision is None or decision.get("over", "cut" not in decision):
            # After rank 0's loop is over, one more turn shows whether that matters.
            was_led, self._led = self._led, False
            decision = {"cut": False} if was_led else self._decision(did)
            if journal.role.rank == 0:
                journal.write("turn", key=key, **decision)
        if decision["cut"]:
            self._cut_short(decision["keep"], decision["left"], decision["jump"], bool(did["collectives"]))

    def _decision(self, did: Counter[str]) -> dict[str, Any]:
        seconds, left = time.monotonic() - self._start, self._left()
        # The last turn is made too, unless it is a whole epoch.
        keep = int(did["steps"] <= self._turns)
        if did["steps"]:
            enough = did["steps"] >= max(2, journal.role.steps - keep) and seconds > _SECONDS_WITH_STEPS
        else:
            patience = _SECONDS_ACCUMULATING if did["backward"] else _SECONDS_WITHOUT
            enough = self._turns >= _LEAST_TURNS and seconds > patience
        cut, jump = enough and (left is None or left > keep), isinstance(self._over, range)
        return {"cut": cut, "keep": keep, "left": left, "jump": jump}

    def _cut_short(self, keep: int, leaders_left: int | None, jump: bool, with_collectives: bool) -> None:
        """A rank whose loop is a little longer or shorter than rank 0's stays so."""
        left = self._left()
        if left is not None and leaders_left is not None and not self._may_leave:
            keep = min(max(0, keep + left - leaders_left), keep + _MOST_EXTRA_TURNS)
        keep = keep if left is None else min(keep, left)
        if jump and isinstance(self._over, range):
            self._iterator = iter(self._over[len(self._over) - keep :])
        elif jump:
            journal.write(
                "unlike", text=f"the loop at {self._site} cannot skip to its end as it does on rank 0"
            )
        self._turns_left = keep
        ending.add(self._site)
        self._cut = {
            "made": self._turns + keep,
            "of": None if left is None else self._turns + left,
            "shared": with_collectives,
        }

    def _tell_of_the_cut(self) -> None:
        """Only from here on does the rehearsal differ from the real run."""
        if self._cut:
            journal.write("cut", name=self._name, site=self._site, **self._cut)
            self._cut = {}
            ending.discard(self._site)

    def _left(self) -> int | None:
        try:
            return max(0, len(self._over) - self._turns)
        except Exception:  # it has no length, or only pretends to
            return None
