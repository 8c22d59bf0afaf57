"""The coordinator's part in the watch: calls the rounds, and decides when to speak or stop the job."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from rankrun.diagnose.delay import Delay, explain_delay, find_delay
from rankrun.diagnose.mismatch import mismatches
from rankrun.diagnose.scene import Scene
from rankrun.diagnose.staging import stage
from rankrun.diagnose.standoff import Standoff
from rankrun.diagnose.verdicts import Proof, explain_mismatch, prove
from rankrun.watch.rounds import Rounds
from rankrun_preflight.findings import Finding

_POLL_SECONDS = 0.5
_POLL_SECONDS_PER_NODE = 0.001
_PATIENCE_SECONDS = 3.0
# How long a proof that rests on waits must stand.
_CONFIRM_SECONDS = 0.9
# Ahead of XLA's warning at 20 s and its abort at 40 s.
NOTICE_SECONDS = 15.0
_ROUNDS_TO_SETTLE = 4
_MAX_NOTICES = 20


@dataclass(frozen=True)
class Orders:
    """`gates` are the ranks of each gated flag."""

    gates: Mapping[str, Collection[int]]
    hang_timeout: float | None
    show: Callable[[Scene], None]
    remark: Callable[[Finding], None]
    give_up_on_the_silent: Callable[[], None]


class Watch:
    def __init__(self, rounds: Rounds, orders: Orders, nodes: int) -> None:
        self._rounds, self._orders = rounds, orders
        self._pause = max(_POLL_SECONDS, nodes * _POLL_SECONDS_PER_NODE)
        self._suspicion: tuple[Proof, float] | None = None
        self._unaligned: set[str] = set()
        self._rounds_disputed: Counter[str] = Counter()
        self._noticed: set[object] = set()
        self._resumed_at = time.monotonic()
        self._status_asked = False
        self._last_shown: tuple[Standoff, float] | None = None

    def show_next_round(self) -> None:
        self._status_asked = True

    async def keep(self) -> Proof:
        """Returns only when the job must stop, with every rank's stack taken."""
        while True:
            began = time.monotonic()
            if proof := await self._round():
                return proof
            await asyncio.sleep(max(self._pause / 5, began + self._pause - time.monotonic()))
            if time.monotonic() - began > self._pause + 2 * _PATIENCE_SECONDS:  # we were suspended
                self._resumed_at = time.monotonic()

    async def look_back(self) -> Proof | None:
        """After all ranks have ended well: their last collectives have not been compared yet."""
        rounds = self._rounds
        for _ in range(3):
            if not await rounds.call(False, _PATIENCE_SECONDS) or rounds.tally.is_current or rounds.alarm:
                break
        if not (rounds.alarm and await rounds.call(True, _PATIENCE_SECONDS)):
            return None
        standoff = rounds.standoff()
        if proof := prove(standoff, self._orders.gates, self._unaligned):
            self._show(standoff, proof)
        else:
            self._settle(standoff, set(rounds.tally.disputed))
        return proof

    async def look_into_failure(self, fallen: Collection[int]) -> Proof | None:
        """gloo answers a wrong collective with a crash, or with a lost connection on the `fallen` ranks."""
        await self._rounds.call(True, self._pause)
        standoff = self._rounds.standoff(fallen)
        proof = prove(standoff, self._orders.gates, self._unaligned)
        self._show(standoff, proof)
        return proof

    def show_failure(self, at_fault: Collection[int], fates: Mapping[int, str]) -> None:
        """Draws the last scene again, now that it is known which ranks failed, and how."""
        if self._last_shown:
            self._orders.show(stage(*self._last_shown, frozenset(at_fault), (), self._slowest(), fates))

    async def _round(self) -> Proof | None:
        rounds, asked = self._rounds, self._status_asked
        close = asked or rounds.alarm or self._suspicion is not None
        if not close and await rounds.call(False, _PATIENCE_SECONDS):
            close = rounds.alarm
        if not close:
            return None
        self._status_asked = False
        is_whole = await rounds.call(True, _PATIENCE_SECONDS)
        standoff = rounds.standoff()
        if asked:
            self._show(standoff, None)
        if any(process.view.condition == "debugging" for process in standoff.processes):
            self._resumed_at, is_whole = time.monotonic(), False
        if not is_whole:
            self._suspicion = None
            if self._orders.hang_timeout and self._waits_for_the_silent():
                self._orders.give_up_on_the_silent()
            return None
        if proof := self._confirmed(prove(standoff, self._orders.gates, self._unaligned)):
            self._show(standoff, proof)
            return proof
        if self._suspicion:
            return None
        self._rounds_disputed = Counter({g: self._rounds_disputed[g] + 1 for g in rounds.tally.disputed})
        self._settle(
            standoff, {g for g, count in self._rounds_disputed.items() if count >= _ROUNDS_TO_SETTLE}
        )
        return self._mind_delay(standoff)

    def _confirmed(self, proof: Proof | None) -> Proof | None:
        now, earlier = time.monotonic(), self._suspicion
        if proof is None:
            self._suspicion = None
        elif not earlier or earlier[0].steps != proof.steps:
            self._suspicion = (proof, now)
        elif not proof.rests_on_waits or now - earlier[1] >= _CONFIRM_SECONDS:
            return proof
        return None

    def _settle(self, standoff: Standoff, groups: set[str]) -> None:
        """Their members differed, and nothing came of it."""
        for mismatch in mismatches(standoff) if groups - self._unaligned else ():
            if mismatch.group in groups:
                self._unaligned.add(mismatch.group)
                self._remark_once("differ", lambda: explain_mismatch(standoff, mismatch))  # noqa: B023
        for group in groups:
            self._rounds.tally.settle(group)

    def _mind_delay(self, standoff: Standoff) -> Proof | None:
        if (delay := find_delay(standoff)) is None:
            return None
        seconds = self._seconds_of(delay)
        if self._is_overdue(delay):
            verdict = Proof(
                explain_delay(standoff, delay, seconds, is_fatal=True), frozenset(), True, standoff.waiting
            )
            self._show(standoff, verdict)
            return verdict
        # A checkpoint that is slow every hour is mentioned once.
        topic = (delay.holders, delay.waiter.call.site, delay.waiter.call.operation)
        if seconds >= NOTICE_SECONDS and self._remark_once(
            topic, lambda: explain_delay(standoff, delay, seconds, False)
        ):
            self._show(standoff, None)
        return None

    def _waits_for_the_silent(self) -> bool:
        """Whether ranks have waited past the timeout, and only for those whose agents do not answer."""
        standoff = self._rounds.standoff(punctual=True)
        if (delay := find_delay(standoff)) is None or not delay.waiter.wait.known:
            return False
        is_theirs = bool(delay.holders) and delay.holders.isdisjoint(standoff.by_rank)
        return is_theirs and self._is_overdue(delay)

    def _seconds_of(self, delay: Delay) -> float:
        return min(delay.seconds, time.monotonic() - self._resumed_at)

    def _is_overdue(self, delay: Delay) -> bool:
        limit = self._orders.hang_timeout
        return bool(limit and self._seconds_of(delay) >= limit)

    def _remark_once(self, topic: object, explain: Callable[[], Finding]) -> bool:
        if topic in self._noticed or len(self._noticed) >= _MAX_NOTICES:
            return False
        self._noticed.add(topic)
        self._orders.remark(explain())
        return True

    def _show(self, standoff: Standoff, proof: Proof | None) -> None:
        delay = find_delay(standoff)
        odd = proof.finding.ranks if proof else delay.holders if delay and delay.seconds >= 1 else ()
        self._last_shown, steps = (standoff, time.time()), proof.steps if proof else ()
        self._orders.show(stage(*self._last_shown, frozenset(odd), steps, self._slowest(), {}))

    def _slowest(self) -> str:
        if (found := self._rounds.tally.slowest()) is None:
            return ""
        rank, share, seconds = found
        return (
            f"rank {rank} ({self._rounds.hosts.get(rank)}) came last to {share:.0%} of the collectives "
            f"that had to wait, typically by {seconds * 1000:.0f} ms"
        )
