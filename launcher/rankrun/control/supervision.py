"""The coordinator's part in one attempt: starts the ranks, and on a failure finds its cause."""

import asyncio
from collections.abc import Awaitable, Callable

from rankrun.control.crew import Crew, Member
from rankrun.control.messages import Done, Inquire, Message, Notice, RankNews, StartRanks, StopRanks
from rankrun.diagnose.blame import blame, cause_is_clear
from rankrun.diagnose.facts import RankState
from rankrun.process.environment import Store
from rankrun.report import Ending, JobEnded
from rankrun_preflight.ranksets import name_ranks

StoreOpener = Callable[[bool], Awaitable[Store]]

# The rank at fault often dies last, after its clean-up has taken the others down.
_CAUSE_SECONDS = 5.0
_SLOW_STOP_SECONDS = 3.0
_IDLE_SECONDS = 10.0


class Attempt:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        nodes = [member.node for member in crew.members]
        self._states = {rank: RankState(rank, node.host) for node in nodes for rank in node.ranks}
        self._running = {member: set(member.node.ranks) for member in crew.members}
        self._troubled: dict[int, None] = {}
        self._failed = False
        self._reminders: list[asyncio.TimerHandle] = []

    async def run(self, store: Store, number: int) -> Ending:
        """Returns an ending that a restart could mend, or "ok". Raises `JobEnded` for the others."""
        self._crew.on_news = self._note
        await self._crew.ask_all(StartRanks(store, number), Done)
        try:
            await self._crew.wait_until(lambda: self._failed or not self._running)
        finally:
            for reminder in self._reminders:
                reminder.cancel()
        if not self._failed:
            return Ending("ok", 0)
        try:
            await self._crew.ask_all(Inquire(), Done)
            await self._crew.wait_until(lambda: cause_is_clear(self._in_order()), _CAUSE_SECONDS)
            await self._stop()
        except JobEnded as ended:
            # A scheduler's signal may reach a rank a moment before its launcher.
            failure = blame(self._in_order())
            outranked = ended.ending.outcome == "host-lost" and failure.findings[0].code == "peer-lost"
            raise JobEnded(
                ended.ending if outranked or failure.exit_code == ended.ending.exit_code else failure
            ) from None
        return blame(self._in_order())

    async def _stop(self) -> None:
        reminder = asyncio.get_running_loop().call_later(_SLOW_STOP_SECONDS, self._explain_the_wait)
        try:
            await self._crew.ask_all(StopRanks(), Done)
        finally:
            reminder.cancel()

    def _explain_the_wait(self) -> None:
        if running := [rank for ranks in self._running.values() for rank in ranks]:
            headline = blame(self._in_order()).findings[0].message.partition("\n")[0]
            self._crew.tell_all(
                Notice(f"{headline}; waiting for {name_ranks(running)} to stop (--shutdown-timeout)")
            )

    def _note(self, member: Member, message: Message) -> None:
        if not isinstance(message, RankNews) or message.state.rank not in member.node.ranks:
            return
        state = self._states[message.state.rank] = message.state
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
