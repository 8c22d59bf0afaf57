"""The coordinator's view of its agents: one stream of all that they say."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from rankrun.control.link import Link, LinkError
from rankrun.control.messages import Arrival, Interrupt, Message, Reply, Request
from rankrun.report import Ending, JobEnded
from rankrun_preflight.findings import Finding
from rankrun_preflight.hosts import Node, finding_on, name_nodes

_R = TypeVar("_R", bound=Reply)
HOST_LOST_FIX = "check that host and its network, then run the job again."
_FAREWELL_SECONDS = 2
# Launchers that are killed together are not all heard of at once.
_TOGETHER_SECONDS = 0.3


@dataclass(eq=False)
class Member:
    """`node` is provisional until the roll call ends. A member is `needed` while it has ranks to run."""

    link: Link
    arrival: Arrival
    node: Node
    arrived_at: float = field(default_factory=time.monotonic)
    needed: bool = True
    lost: str = ""


Heard = tuple[Member, Message | LinkError]


class Crew:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self.complete = False
        self.on_news: Callable[[Member, Message], None] = lambda member, message: None
        self._inbox: asyncio.Queue[Heard] = asyncio.Queue()
        self._listening: list[asyncio.Task[None]] = []

    def enrol(self, link: Link, arrival: Arrival) -> None:
        member = Member(link, arrival, Node(arrival.host, arrival.node_rank or 0, 0, 0))
        self.members.append(member)
        self._inbox.put_nowait((member, arrival))
        self._listening.append(asyncio.create_task(self._listen(member)))

    def tell_all(self, message: Message) -> None:
        for member in self.members:
            member.link.send(message)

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
            if isinstance(message, LinkError):
                member.lost = str(message)
                await self._miss(member)
            elif isinstance(message, Interrupt):
                if member.needed or member.arrival.is_coordinator:
                    raise JobEnded(Ending.interrupted(message.signum, member.node.host))
            else:
                self.on_news(member, message)
        return True

    async def ask(self, requests: Mapping[Member, Request], kind: type[_R]) -> dict[Member, _R]:
        replies: dict[Member, _R] = {}
        on_news = self.on_news
        awaited = {member for member in requests if not member.lost}

        def sort(member: Member, message: Message) -> None:
            if isinstance(message, kind) and member in awaited:
                replies[member] = message
                awaited.remove(member)
            else:
                on_news(member, message)

        for member, request in requests.items():
            await self._miss(member)
            member.link.send(request)
        self.on_news = sort
        try:
            await self.wait_until(lambda: all(member.lost for member in awaited))
        finally:
            self.on_news = on_news
        return replies

    async def ask_all(self, request: Request, kind: type[_R]) -> dict[Member, _R]:
        return await self.ask(dict.fromkeys(self.members, request), kind)

    async def dismiss(self) -> None:
        """Lets the agents hang up first: closing with unread input could destroy the verdict in transit."""
        if self._listening:
            await asyncio.wait(self._listening, timeout=_FAREWELL_SECONDS)
        for task in self._listening:
            task.cancel()

    async def _miss(self, member: Member) -> None:
        if not (member.lost and member.needed):
            return
        needed = [other for other in self.members if other.needed]
        deadline = time.monotonic() + _TOGETHER_SECONDS
        while time.monotonic() < deadline and (heard := await self.hear(deadline)):
            if isinstance(heard[1], LinkError):
                heard[0].lost = str(heard[1])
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
                    self._inbox.put_nowait((member, await member.link.receive()))
            except LinkError as error:
                self._inbox.put_nowait((member, error))
