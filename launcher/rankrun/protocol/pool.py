"""The coordinator's view of its agents: one stream of all that they say."""

import asyncio
import contextlib
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from rankrun.core.report import Ending, JobEnded, Report, signal_name
from rankrun.protocol.connection import Connection, ControlConnectionError, encode
from rankrun.protocol.messages import (
    Done,
    Interrupt,
    Message,
    NodeInfo,
    Pong,
    Remark,
    Reply,
    Request,
    Verdict,
)
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import Node, finding_on, name_nodes

_R = TypeVar("_R", bound=Reply)
HOST_LOST_FIX = "check that host and its network, then run the job again."
_FAREWELL_SECONDS = 2
# Launchers that are killed together are not all heard of at once.
_TOGETHER_SECONDS = 0.3


@dataclass(eq=False)
class Member:
    """`node` is provisional until the roll call ends. A member is `needed` while it has ranks to run.

    `askers` await its replies, which come in the order of the requests.
    """

    link: Connection
    arrival: NodeInfo
    node: Node
    arrived_at: float = field(default_factory=time.monotonic)
    needed: bool = True
    lost: str = ""
    missed_beats: int = 0
    askers: "deque[AgentPool]" = field(default_factory=deque)


Heard = tuple[Member, Message | ControlConnectionError]


class NodeFault(Exception):
    """An agent's part in a check broke, so it has no reply to give."""


class AgentPool:
    """Only an elastic job has launchers that are `waiting` for a place, or `onlookers` that will get none."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.waiting: list[Member] = []
        self.onlookers: list[Member] = []
        self.complete = False
        self.is_at_work = False  # its ranks have been started, and none has failed
        self.interruption: Ending | None = None
        self._huddles: list[AgentPool] = []
        self.on_news: Callable[[Member, Message], None] = lambda member, message: None
        self._inbox: asyncio.Queue[Heard] = asyncio.Queue()
        self._listening: list[asyncio.Task[None]] = []

    def enrol(self, link: Connection, arrival: NodeInfo) -> None:
        member = Member(link, arrival, Node(arrival.host, arrival.node_rank or 0, 0, 0))
        member.needed = not self.complete
        (self.waiting if self.complete else self.members).append(member)
        self._inbox.put_nowait((member, arrival))
        self._listening.append(asyncio.create_task(self._listen(member)))

    def tell_all(self, message: Message, who: Callable[[NodeInfo], bool] = lambda _: True) -> None:
        data = encode(message)  # a verdict may list every rank
        for member in (*self.members, *self.onlookers):
            if who(member.arrival):
                member.link.send_encoded(data)

    def wake(self) -> None:
        """Has `wait_until` look at its condition again."""
        self._inbox.put_nowait((self.members[0], self.members[0].arrival))

    @contextlib.contextmanager
    def huddle(self, members: list[Member]) -> Iterator["AgentPool"]:
        """For a talk with a few, while the talk with all goes on."""
        huddle = _Huddle()
        huddle.members = members
        self._huddles.append(huddle)
        try:
            yield huddle
        finally:
            self._huddles.remove(huddle)

    async def hear(self, deadline: float | None = None) -> Heard | None:
        """The next message or loss, unjudged, or None at the deadline."""
        if not self._inbox.empty():
            return self._inbox.get_nowait()
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(
                self._inbox.get(), None if deadline is None else deadline - time.monotonic()
            )
        return None

    async def wait_until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        """Passes news to `on_news` meanwhile. Raises `JobEnded` for an interrupt or a lost host."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while not condition():
            if (heard := await self.hear(deadline)) is None:
                return False
            member, message = heard
            if self._has_gone(member, message):
                await self._miss(member)
            elif isinstance(message, Interrupt):
                if member.needed or member.arrival.is_coordinator:
                    raise JobEnded(Ending.interrupted(message.signum, member.node.host))
            elif not isinstance(message, ControlConnectionError):
                self.on_news(member, message)
        return True

    async def ask(self, requests: Mapping[Member, Request], kind: type[_R]) -> dict[Member, _R]:
        """Raises `NodeFault`, once all have answered, if one answers with an error in a reply's place."""
        replies: dict[Member, _R] = {}
        faults: list[str] = []
        on_news = self.on_news
        awaited = {member for member in requests if not member.lost}

        def sort(member: Member, message: Message) -> None:
            if isinstance(message, kind) and member in awaited:
                replies[member] = message
                awaited.remove(member)
            elif isinstance(message, Done) and message.error and member in awaited:
                faults.append(f"on {name_nodes([member.node])}: {message.error}")
                awaited.remove(member)
            else:
                on_news(member, message)

        for member, request in requests.items():
            await self._miss(member)
            member.askers.append(self)
            member.link.send(request)
        self.on_news = sort
        try:
            await self.wait_until(lambda: all(member.lost for member in awaited))
        finally:
            self.on_news = on_news
        if faults:
            raise NodeFault(faults[0])
        return replies

    async def ask_all(self, request: Request, kind: type[_R]) -> dict[Member, _R]:
        return await self.ask(dict.fromkeys(self.members, request), kind)

    async def dismiss(self) -> None:
        """Lets the agents hang up first: closing with unread input could destroy the verdict in transit."""
        if self._listening:
            await asyncio.wait(self._listening, timeout=_FAREWELL_SECONDS)
        for task in self._listening:
            task.cancel()

    def _has_gone(self, member: Member, message: Message | ControlConnectionError) -> bool:
        """A signal to a launcher of an elastic job takes only that node out, unless it coordinates."""
        arrival = member.arrival
        if (
            arrival.least_nnodes
            and arrival.is_coordinator
            and isinstance(message, Interrupt | ControlConnectionError)
        ):
            self.interruption = Ending.interrupted(getattr(message, "signum", signal.SIGHUP), arrival.host)
            raise JobEnded(self.interruption)
        if isinstance(message, ControlConnectionError):
            member.lost = member.lost or str(message)
        elif isinstance(message, Interrupt) and arrival.least_nnodes:
            member.lost = f"it was stopped by {signal_name(message.signum)}"
            member.link.send(Verdict(Report(Ending.interrupted(message.signum, arrival.host), ())))
        else:
            return False
        return True

    async def _miss(self, member: Member) -> None:
        if not (member.lost and member.needed):
            return
        needed = [other for other in self.members if other.needed]
        deadline = time.monotonic() + _TOGETHER_SECONDS
        while time.monotonic() < deadline and (heard := await self.hear(deadline)):
            self._has_gone(*heard)
        lost = [other for other in needed if other.lost or (member.link.silent and other.link.silent)]
        raise JobEnded(Ending.host_lost(self._explain_loss(lost, member.lost)))

    def _explain_loss(self, lost: list[Member], reason: str) -> Finding:
        afar = [member for member in self.members if member.link.leaves_host]
        if len({member.node.host for member in afar}) > 1 and all(member.link.silent for member in afar):
            lost = [member for member in self.members if member not in afar]
            message = f"{name_nodes([m.node for m in lost])} is cut off: all other hosts went silent at once"
        elif len(lost) > 1:
            how = (
                "they went silent"
                if all(member.link.silent for member in lost)
                else "their connections closed"
            )
            message = f"lost the launchers of {name_nodes([m.node for m in lost])}: {how}"
        else:
            message = f"lost the launcher of {name_nodes([lost[0].node])}: {reason}"
        return finding_on([member.node for member in lost], "host-lost", "error", message, HOST_LOST_FIX)

    async def _listen(self, member: Member) -> None:
        with contextlib.closing(member.link):
            try:
                while True:
                    self._deliver(member, await member.link.receive())
            except ControlConnectionError as error:
                self._deliver(member, error)

    def _deliver(self, member: Member, message: Message | ControlConnectionError) -> None:
        hearers: list[AgentPool] = []
        if isinstance(message, Pong):
            member.missed_beats = 0
        elif isinstance(message, Remark) and member in self.members:  # one has seen it, and all must know
            self.tell_all(message)
        elif member.askers and isinstance(message, Reply):
            hearers = [member.askers.popleft()]
        else:
            hearers = [self, *(huddle for huddle in self._huddles if member in huddle.members)]
        for pool in hearers:
            pool._inbox.put_nowait((member, message))


class _Huddle(AgentPool):
    """It needs all its members. What follows from a loss is for the whole crew to decide."""

    async def _miss(self, member: Member) -> None:
        if member.lost:
            raise JobEnded(Ending.host_lost(self._explain_loss([member], member.lost)))
