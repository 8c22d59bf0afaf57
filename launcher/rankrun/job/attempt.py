"""The coordinator's part in one attempt: starts the ranks, watches them, and finds why they ended."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rankrun.core.rank_state import RankState
from rankrun.core.report import Ending, JobEnded
from rankrun.core.status_view import StatusView
from rankrun.diagnose.proofs import Proof
from rankrun.diagnose.root_cause import cause_is_clear, fallen, fates, is_of_an_error, judge
from rankrun.protocol.messages import (
    Done,
    Message,
    Notice,
    RankUpdate,
    RequestRankStates,
    RequestStatus,
    StartRanks,
    StopRanks,
)
from rankrun.protocol.pool import AgentPool, Member
from rankrun.protocol.watch_messages import PollReply
from rankrun.runtimes.environment import Store
from rankrun.watch.monitor import Orders, Watch
from rankrun.watch.poller import Poller
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.ranksets import name_ranks

StoreOpener = Callable[[bool], Awaitable[Store]]

# The rank at fault often dies last, after its clean-up has taken the others down.
_CAUSE_SECONDS = 5.0
_REVIEW_SECONDS = 0.02
_SLOW_STOP_SECONDS = 3.0
_IDLE_SECONDS = 10.0


class Attempt:
    def __init__(self, pool: AgentPool, orders: Orders) -> None:
        self._pool, self._orders = pool, orders
        self._rounds = Poller(pool.members)
        is_watched = any(member.arrival.watch for member in pool.members)
        self._watch = Watch(self._rounds, orders, len(pool.members)) if is_watched else None
        nodes = [member.node for member in pool.members]
        self._states = {rank: RankState(rank, node.host) for node in nodes for rank in node.ranks}
        self._running = {member: set(member.node.ranks) for member in pool.members}
        self._troubled: dict[int, None] = {}
        self._failed = False
        self.is_called_off = False
        self._reminders: list[asyncio.TimerHandle] = []

    async def run(self, store: Store, number: int) -> Ending:
        """Raises `JobEnded` for an interrupt or a lost host."""
        self._pool.on_news = self._note
        await self._pool.ask_all(StartRanks(store, number), Done)
        self._pool.is_at_work = True
        try:
            if not (proof := await self._consult(Watch.keep, until=self._is_over)):
                await self._pool.wait_until(self._is_over)
        finally:
            self._pool.is_at_work = False
            for reminder in self._reminders:
                reminder.cancel()
        if self.is_called_off and not (proof or self._failed):
            return Ending("ok", 0)
        if not (proof or self._failed or (proof := await self._look_back())):
            return Ending("ok", 0)
        try:
            await self._pool.ask_all(RequestRankStates(), Done)
            if not proof or is_of_an_error(proof, self._in_order()):
                await self._await_the_cause()
            proof = proof or await self._consult(lambda w: w.look_into_failure(fallen(self._in_order())))
            await self._stop(proof)
        except JobEnded as ended:
            # A scheduler's signal may reach a rank a moment before its launcher.
            failure = judge(self._in_order(), proof)
            outranked = ended.ending.outcome == "host-lost" and failure.findings[0].code == "peer-lost"
            if outranked or failure.exit_code == ended.ending.exit_code:
                raise
            losses = (replace(f, severity="warning") for f in ended.ending.findings if f.code == "host-lost")
            raise JobEnded(replace(failure, findings=(*failure.findings, *losses))) from None
        ending = judge(self._in_order(), proof)
        if self._watch and ending.outcome == "failed":
            with Guard("the picture of the failure"):
                self._watch.show_failure(ending.findings[0].ranks, fates(self._in_order()))
        return ending

    def call_off(self) -> None:
        """Makes `run` return with the ranks still running, unless they have begun to end by themselves."""
        if not (self._troubled or any(state.returncode is not None for state in self._states.values())):
            self.is_called_off = True
            self._pool.wake()

    def _is_over(self) -> bool:
        return self.is_called_off or self._failed or not self._running

    async def _await_the_cause(self) -> None:
        """Looks at all ranks only now and then: doing so for each one's news would take quadratic time."""
        deadline = time.monotonic() + _CAUSE_SECONDS
        while not cause_is_clear(self._in_order()) and time.monotonic() < deadline:
            await self._pool.wait_until(lambda: False, _REVIEW_SECONDS)

    async def _look_back(self) -> Proof | None:
        try:
            return await self._consult(Watch.look_back)
        except JobEnded:  # the ranks have all ended well, whatever happens to a launcher now
            return None

    async def _consult(
        self, look: Callable[[Watch], Awaitable[Proof | None]], until: Callable[[], bool] = lambda: False
    ) -> Proof | None:
        """Hears the agents while the watch looks."""
        if self._watch is None:
            return None
        looking = asyncio.ensure_future(look(self._watch))
        hearing = asyncio.create_task(self._pool.wait_until(lambda: until() or looking.done()))
        try:
            done, _ = await asyncio.wait([looking, hearing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            looking.cancel()
            hearing.cancel()
        if hearing in done:
            hearing.result()
        with Guard("the watch") as guard:
            return looking.result() if looking in done else None
        if "watch-limited" not in self._orders.skip:
            message = f"the job goes on unwatched, since {guard.note}"
            self._orders.remark(Finding("watch-limited", "warning", message))
        self._watch = None
        return None

    async def _stop(self, proof: Proof | None) -> None:
        reminder = asyncio.get_running_loop().call_later(_SLOW_STOP_SECONDS, self._explain_the_wait, proof)
        stuck = proof.stuck if proof and not is_of_an_error(proof, self._in_order()) else frozenset()
        requests = {m: StopRanks(tuple(stuck.intersection(m.node.ranks))) for m in self._pool.members}
        try:
            await self._pool.ask(requests, Done)
        finally:
            reminder.cancel()

    def _explain_the_wait(self, proof: Proof | None) -> None:
        if running := [rank for ranks in self._running.values() for rank in ranks]:
            headline = judge(self._in_order(), proof).findings[0].message.partition("\n")[0]
            self._pool.tell_all(
                Notice(f"{headline}; waiting for {name_ranks(running)} to stop (--shutdown-timeout)")
            )

    def _note(self, member: Member, message: Message) -> None:
        match message:
            case PollReply():
                self._rounds.hear(member, message)
            case RequestStatus() if self._watch:
                self._watch.show_next_round()
            case RequestStatus():
                self._orders.show(StatusView(time.time(), ()))
            case RankUpdate(state) if state.rank in member.node.ranks:
                self._note_rank(member, state)

    def _note_rank(self, member: Member, state: RankState) -> None:
        self._states[state.rank] = state
        self._failed |= state.failed
        if state.failed or state.raised:
            self._troubled.setdefault(state.rank)
        else:
            self._troubled.pop(state.rank, None)
        if state.returncode is not None and member in self._running:
            self._running[member].discard(state.rank)
            if not self._running[member]:
                del self._running[member]
                member.needed = False
                if not self._failed:
                    loop = asyncio.get_running_loop()
                    self._reminders.append(loop.call_later(_IDLE_SECONDS, self._explain_the_idling, member))

    def _explain_the_idling(self, member: Member) -> None:
        running = name_ranks(rank for ranks in self._running.values() for rank in ranks)
        stay = "; this launcher coordinates them and must stay" if member.arrival.is_coordinator else ""
        member.link.send(Notice(f"the ranks here have finished; waiting for {running}{stay}"))

    def _in_order(self) -> list[RankState]:
        """Trouble in the order that we heard of it: hosts' clocks cannot be compared."""
        return [self._states[rank] for rank in {**self._troubled, **self._states}]
