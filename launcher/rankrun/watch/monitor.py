"""The coordinator's part in the watch: calls the rounds, and decides when to speak or stop the job."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from rankrun.core.status_view import StatusView
from rankrun.diagnose.mismatch import HARMLESS, mismatches
from rankrun.diagnose.proofs import Proof, explain_mismatch, failed_setup, proofs, traced_back
from rankrun.diagnose.status_view import build_status_view
from rankrun.diagnose.straggler import Straggler, explain_straggler, find_straggler
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.protocol.watch_messages import BUSY_DEVICE_SECONDS
from rankrun.watch.poller import Poller
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import debug, sparing_the_job
from rankrun_preflight.ranksets import host_names, name_ranks

_POLL_SECONDS = 0.5
_POLL_SECONDS_PER_NODE = 0.001
_PATIENCE_SECONDS = 3.0
# How long a proof that rests on waits must stand.
_CONFIRM_SECONDS = 0.9
# Ahead of XLA's warning at 20 s and its abort at 40 s.
NOTICE_SECONDS = 15.0
_ROUNDS_TO_SETTLE = 4
_MAX_NOTICES = 20
_MAX_STEPS_TIMED = 64
_FIXES = {
    "job-smaller": "check how the script or its trainer joins the job and picks its devices. "
    "No action is needed if this is meant."
}


@dataclass(frozen=True)
class Orders:
    """`gates` are the ranks of each gated flag. A verdict whose code is in `skip` is only a warning."""

    gates: Mapping[str, Collection[int]]
    skip: Collection[str]
    hang_timeout: float | None
    show: Callable[[StatusView], None]
    remark: Callable[[Finding], None]
    give_up_on_the_silent: Callable[[], None]


class Watch:
    """Each part of the diagnosis has its own guard, so that the others and the timeout outlast a fault."""

    def __init__(self, rounds: Poller, orders: Orders, nodes: int) -> None:
        self._rounds, self._orders = rounds, orders
        self._pause = max(_POLL_SECONDS, nodes * _POLL_SECONDS_PER_NODE)
        self._suspicion: tuple[Proof, float] | None = None
        self._unaligned: set[str] = set()
        self._pairings: dict[str, Finding] = {}
        self._first_seen: dict[tuple[str, int], float] = {}
        self._rounds_disputed: Counter[str] = Counter()
        self._noticed: set[object] = set()
        self._waits_noticed = 0
        self._resumed_at = time.monotonic()
        self._status_asked = False
        self._last_shown: tuple[WaitGraph, float] | None = None

    def show_next_round(self) -> None:
        self._status_asked = True

    async def keep(self) -> Proof:
        """Returns only when the job must stop, with every rank's stack taken."""
        while True:
            began, proof = time.monotonic(), None
            with self._guard("the diagnosis"):
                proof = await self._round()
            self._mention_gaps()
            if proof := proof or self._bare_timeout():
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
        self._mention_gaps()
        if not (rounds.alarm and await rounds.call(True, _PATIENCE_SECONDS)):
            return None
        wait_graph = rounds.wait_graph()
        if proof := self._unless_skipped(self._prove(wait_graph)):
            self._show(wait_graph, proof)
        else:
            self._settle(wait_graph, set(rounds.tally.disputed))
        return proof

    async def look_into_failure(self, fallen: Collection[int]) -> Proof | None:
        """gloo answers a wrong collective with a crash, or with a lost connection on the `fallen` ranks."""
        await self._rounds.call(True, self._pause)
        self._mention_gaps()
        wait_graph = self._rounds.wait_graph(fallen)
        proof = self._unless_skipped(failed_setup(wait_graph) or self._prove(wait_graph))
        self._show(wait_graph, proof)
        return proof

    def show_failure(self, at_fault: Collection[int], fates: Mapping[int, str]) -> None:
        """Draws the last scene again, now that it is known which ranks failed, and how."""
        if self._last_shown:
            with self._guard("the picture of the ranks"):
                self._orders.show(
                    build_status_view(*self._last_shown, frozenset(at_fault), (), self._slowest(), fates)
                )

    async def _round(self) -> Proof | None:
        rounds, asked = self._rounds, self._status_asked
        close = asked or rounds.alarm or self._suspicion is not None
        if not close and await rounds.call(False, _PATIENCE_SECONDS):
            close = rounds.alarm
        if not close:
            return None
        self._status_asked = False
        is_whole = await rounds.call(True, _PATIENCE_SECONDS)
        wait_graph = rounds.wait_graph()
        if asked:
            self._show(wait_graph, None)
        if any(process.view.condition == "debugging" for process in wait_graph.processes):
            self._resumed_at, is_whole = time.monotonic(), False
        if not is_whole:
            self._suspicion = None
            if self._orders.hang_timeout and self._waits_for_the_silent():
                self._orders.give_up_on_the_silent()
            return None
        if proof := self._unless_skipped(self._confirmed(self._prove(wait_graph))):
            self._show(wait_graph, proof)
            return proof
        if self._suspicion:
            return None
        self._rounds_disputed = Counter({g: self._rounds_disputed[g] + 1 for g in rounds.tally.disputed})
        self._settle(
            wait_graph, {g for g, count in self._rounds_disputed.items() if count >= _ROUNDS_TO_SETTLE}
        )
        return self._mind_delay(wait_graph)

    def _prove(self, wait_graph: WaitGraph) -> Proof | None:
        """The first proof, but for those that have already been given as warnings."""
        with self._guard("the search for a deadlock or a mismatch"):
            for mismatch in mismatches(wait_graph):
                if mismatch.paired and mismatch.group not in self._pairings:
                    self._pairings[mismatch.group] = explain_mismatch(wait_graph, mismatch)
            found = proofs(wait_graph, self._orders.gates, self._unaligned)
            traced = (traced_back(proof, self._pairings) for proof in found)
            return next((proof for proof in traced if proof.finding.code not in self._noticed), None)
        return None

    def _confirmed(self, proof: Proof | None) -> Proof | None:
        now, earlier = time.monotonic(), self._suspicion
        if proof is None:
            self._suspicion = None
        elif not earlier or earlier[0].steps != proof.steps:
            debug(f"the watch suspects {proof.finding.code} at {sorted(proof.steps)[:3]}")
            self._suspicion = (proof, now)
        elif not proof.rests_on_waits or now - earlier[1] >= _CONFIRM_SECONDS:
            return proof
        return None

    def _unless_skipped(self, proof: Proof | None) -> Proof | None:
        if proof is None or proof.finding.code not in self._orders.skip:
            return proof
        finding, self._suspicion = proof.finding, None
        if finding.code not in self._noticed:
            self._noticed.add(finding.code)
            message = f"{finding.message}\n\nThe job goes on, since --skip {finding.code} is given."
            self._orders.remark(replace(finding, severity="warning", message=message))
        return None

    def _settle(self, wait_graph: WaitGraph, groups: set[str]) -> None:
        """Their members differed, and nothing came of it."""
        with self._guard("the comparison of calls"):
            for mismatch in mismatches(wait_graph) if groups - self._unaligned else ():
                if mismatch.group not in groups:
                    continue
                if mismatch.unaligns:
                    self._unaligned.add(mismatch.group)
                if not mismatch.proven:
                    topic = mismatch.about if mismatch.about in HARMLESS else "differ"
                    self._remark_once(topic, lambda: explain_mismatch(wait_graph, mismatch))  # noqa: B023
        for group in groups:
            self._rounds.tally.settle(group)

    def _mind_delay(self, wait_graph: WaitGraph) -> Proof | None:
        if (delay := find_straggler(wait_graph)) is None:
            return None
        seconds = self._seconds_of(delay)
        if self._is_overdue(delay):
            finding = explain_straggler(wait_graph, delay, seconds, is_fatal=True)
            if verdict := self._unless_skipped(_timeout(finding, wait_graph.waiting)):
                self._show(wait_graph, verdict)
            return verdict
        # A checkpoint that is slow every hour is mentioned once.
        topic = (delay.holders, delay.waiter.call.site, delay.waiter.call.operation)
        if seconds >= NOTICE_SECONDS + _excused(delay) and self._waits_noticed < _MAX_NOTICES:
            with self._guard("the explanation of a wait"):
                if self._remark_once(topic, lambda: explain_straggler(wait_graph, delay, seconds, False)):
                    self._waits_noticed += 1
                    self._show(wait_graph, None)
        return None

    def _bare_timeout(self) -> Proof | None:
        """The user's limit also holds where the diagnosis has broken."""
        limit, waited = self._orders.hang_timeout, self._rounds.longest_wait
        # A diagnosis that works has had its turn by then.
        if not limit or min(waited, time.monotonic() - self._resumed_at) < limit + _PATIENCE_SECONDS:
            return None
        message = f"a rank has waited {waited:.0f} s in a collective, and the watch could not tell for whom"
        finding = Finding("hang-timeout", "error", message, "see the ranks' output, or raise --hang-timeout.")
        return self._unless_skipped(_timeout(finding, frozenset()))

    def _waits_for_the_silent(self) -> bool:
        """Whether ranks have waited past the timeout, and only for those whose agents do not answer."""
        wait_graph = self._rounds.wait_graph(punctual=True)
        if (delay := find_straggler(wait_graph)) is None or not delay.waiter.wait.known:
            return False
        is_theirs = bool(delay.holders) and delay.holders.isdisjoint(wait_graph.by_rank)
        return is_theirs and self._is_overdue(delay) and "hang-timeout" not in self._orders.skip

    def _seconds_of(self, delay: Straggler) -> float:
        now, waiter = time.monotonic(), delay.waiter
        since = self._resumed_at
        if waiter.absent and not waiter.wait.first:
            # Such a rank cannot tell that its calls finish one by one, but we see its peers catch up.
            if len(self._first_seen) > _MAX_STEPS_TIMED:
                self._first_seen.clear()
            since = max(since, self._first_seen.setdefault((waiter.wait.group, waiter.position), now))
        return min(delay.seconds, now - since)

    def _is_overdue(self, delay: Straggler) -> bool:
        limit = self._orders.hang_timeout
        return bool(limit and self._seconds_of(delay) >= limit + _excused(delay))

    def _guard(self, part: str) -> contextlib.AbstractContextManager[None]:
        def mention(note: str) -> None:
            self._remark_once(part, lambda: _gap(f"the job goes on, but {note}"))

        return sparing_the_job(part, mention)

    def _mention_gaps(self) -> None:
        hosts = self._rounds.hosts
        for (code, text), ranks in list(self._rounds.gaps.items())[:_MAX_NOTICES]:
            where = "" if len(ranks) == len(hosts) else f"on {name_ranks(ranks)}, "
            finding = replace(
                _gap(where + text, code), hosts=host_names(hosts[r] for r in ranks if r in hosts)
            )
            self._remark_once(text, lambda: finding)  # noqa: B023

    def _remark_once(self, topic: object, explain: Callable[[], Finding]) -> bool:
        if topic in self._noticed:
            return False
        self._noticed.add(topic)
        if (finding := explain()).code not in self._orders.skip:
            self._orders.remark(finding)
        return True

    def _show(self, wait_graph: WaitGraph, proof: Proof | None) -> None:
        with self._guard("the picture of the ranks"):
            delay = find_straggler(wait_graph)
            odd = proof.finding.ranks if proof else delay.holders if delay and delay.seconds >= 1 else ()
            self._last_shown, steps = (wait_graph, time.time()), proof.steps if proof else ()
            self._orders.show(
                build_status_view(*self._last_shown, frozenset(odd), steps, self._slowest(), {})
            )

    def _slowest(self) -> str:
        if (found := self._rounds.tally.slowest()) is None:
            return ""
        rank, share, seconds = found
        return (
            f"rank {rank} ({self._rounds.hosts.get(rank)}) came last to {share:.0%} of the collectives "
            f"that had to wait, typically by {seconds * 1000:.0f} ms"
        )


def _timeout(finding: Finding, stuck: frozenset[int]) -> Proof:
    return Proof(finding, frozenset(), True, stuck, shows_wrong_calls=False)


def _excused(delay: Straggler) -> float:
    return BUSY_DEVICE_SECONDS if delay.on_busy_devices else 0.0


def _gap(message: str, code: str = "watch-limited") -> Finding:
    return Finding(code, "warning", message, _FIXES.get(code, ""))
