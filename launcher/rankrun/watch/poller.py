"""Polls the agents for the coordinator, and keeps their latest replies."""

import asyncio
import contextlib
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from rankrun.core.snapshots import NodeSnapshot
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.protocol.pool import Member
from rankrun.protocol.watch_messages import CompareRange, GroupProgress, Poll, PollReply, unpack
from rankrun_preflight.guard import Guard

_SAMPLES = 200
_ENOUGH_SAMPLES = 4
# A smaller delay may just be the error in comparing two hosts' clocks.
_LATE_SECONDS = 0.005
_PERSISTENT_SHARE = 0.6
# Lets the estimate of a clock's offset follow that clock's drift.
_CLOCK_DRIFT_PER_ROUND = 0.0001


class Digests:
    """Compares checksums of each group's calls, so that no calls need to be sent while the ranks agree.

    `disputed` holds the groups whose members differ within their range. Such a range stays where it is until
    `settle` is called.
    """

    def __init__(self) -> None:
        self.ranges: dict[str, CompareRange] = {}
        self.disputed: set[str] = set()
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)

    @property
    def is_current(self) -> bool:
        """Whether all calls that the ranks were last seen to have made have been compared."""
        return all(compare_range.agreed == compare_range.reached for compare_range in self.ranges.values())

    def compare(self, nodes: Iterable[tuple[Mapping[str, GroupProgress], float]]) -> None:
        """Takes each node's progress in each group, with the offset that converts its clock to ours."""
        by_group: dict[str, list[tuple[GroupProgress, float]]] = {}
        for group_progress, offset in nodes:
            for group, progress in group_progress.items():
                by_group.setdefault(group, []).append((progress, offset))
        complete = {
            g: parts for g, parts in by_group.items() if sum(s.present for s, _ in parts) == parts[0][0].size
        }
        self.disputed &= complete.keys()
        self.ranges = {group: self._next_range(group, parts) for group, parts in complete.items()}

    def settle(self, group: str) -> None:
        self.disputed.discard(group)
        self.ranges[group] = CompareRange(self.ranges[group].reached, self.ranges[group].reached)

    def slowest(self) -> tuple[int, float, float] | None:
        """Returns the persistent straggler, its share of the delayed calls, and its median delay."""
        late = [(rank, delay) for rank, delay in self._arrivals if delay >= _LATE_SECONDS]
        if len(late) < max(_ENOUGH_SAMPLES, len(self._arrivals) // 5):
            return None
        rank = Counter(rank for rank, _ in late).most_common(1)[0][0]
        delays = [delay for each, delay in late if each == rank]
        share = len(delays) / len(late)
        is_persistent = share >= _PERSISTENT_SHARE and self._is_significant(len(delays), len(late))
        return (rank, share, sorted(delays)[len(delays) // 2]) if is_persistent else None

    @staticmethod
    def _is_significant(times: int, waits: int) -> bool:
        """Whether a rank was last more often than by chance.

        Of two equal ranks, each is last half of the time.
        """
        return bool(times - waits / 2 >= waits**0.5)

    def _next_range(self, group: str, parts: list[tuple[GroupProgress, float]]) -> CompareRange:
        compare_range = self.ranges.get(group, CompareRange(0, 0))
        if group in self.disputed or len({digest for s, _ in parts for digest in s.digests}) > 1:
            self.disputed.add(group)
            return compare_range
        # A range begins at the call that the ranks were waiting in when they were polled.
        if compare_range.agreed and all(progress.digests for progress, _ in parts):
            last_at, last = max((progress.latest_at + offset, progress.latest) for progress, offset in parts)
            self._arrivals.append((last, last_at - min(s.earliest_at + offset for s, offset in parts)))
        low = min(progress.low for progress, _ in parts)
        return CompareRange(min(compare_range.reached, low), low)


@dataclass
class _AgentState:
    """An agent's latest replies. `offset` converts its clock to ours, to within its fastest message."""

    poll_reply: PollReply | None = None
    node_snapshot: NodeSnapshot | None = None
    offset: float = float("inf")


class Poller:
    """Polls all agents of an attempt, one round at a time."""

    def __init__(self, members: list[Member]) -> None:
        self.digests = Digests()
        self.hosts = {rank: member.node.host for member in members for rank in member.node.ranks}
        self._agents = {member: _AgentState() for member in members}
        self._round = 0
        self._gaps: dict[tuple[str, str], set[int]] = {}
        self._awaited: set[Member] = set()
        self._answered = asyncio.Event()

    @property
    def wants_snapshot(self) -> bool:
        replies = (agent.poll_reply for member, agent in self._agents.items() if not member.lost)
        return bool(self.digests.disputed) or any(
            poll_reply and poll_reply.wants_snapshot for poll_reply in replies
        )

    @property
    def gaps(self) -> dict[tuple[str, str], set[int]]:
        """The ranks that each coverage gap applies to, by the gap's code and text."""
        for poll_reply in filter(None, (agent.poll_reply for agent in self._agents.values())):
            for gap in poll_reply.gaps:
                self._gaps.setdefault((gap.code, gap.text), set()).update(gap.ranks)
        return self._gaps

    @property
    def longest_wait(self) -> float:
        replies = (agent.poll_reply for member, agent in self._agents.items() if not member.lost)
        return max((poll_reply.waited for poll_reply in replies if poll_reply), default=0.0)

    def hear(self, member: Member, poll_reply: PollReply) -> None:
        """Records an agent's reply."""
        agent = self._agents[member]
        if poll_reply.node_snapshot:
            agent.node_snapshot = None  # if unpacking fails, these ranks are unobserved
            with Guard("reading a node's snapshot") as guard:
                agent.node_snapshot = unpack(poll_reply.node_snapshot)
            if guard.fault:
                text = f"collectives are not watched, since {guard.note}"
                self._gaps.setdefault(("watch-limited", text), set()).update(member.node.ranks)
        agent.offset = min(agent.offset + _CLOCK_DRIFT_PER_ROUND, time.monotonic() - poll_reply.clock)
        if poll_reply.round == self._round:
            agent.poll_reply = poll_reply
            self._awaited.discard(member)
            if not self._awaited:
                self._answered.set()

    async def poll(self, detailed: bool, timeout: float) -> bool:
        """Runs one round, and returns whether every agent replied in time.

        Agents that have left do not count.
        """
        self._round += 1
        self._awaited = {member for member in self._agents if not member.lost}
        self._answered.clear()
        for member in self._awaited:
            agent = self._agents[member]
            groups = agent.poll_reply.group_progress if agent.poll_reply else ()
            ranges = {group: self.digests.ranges[group] for group in groups if group in self.digests.ranges}
            member.link.send(Poll(self._round, ranges, detailed))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._answered.wait(), timeout)
        if any(not member.lost for member in self._awaited):
            return False
        present = (
            (agent.poll_reply, agent.offset) for member, agent in self._agents.items() if not member.lost
        )
        self.digests.compare(
            (poll_reply.group_progress, offset) for poll_reply, offset in present if poll_reply
        )
        return True

    def wait_graph(
        self, secondary_failures: Collection[int] = (), only_responsive: bool = False
    ) -> WaitGraph:
        """Builds the wait graph from the last detailed poll.

        A lost agent's last reply is out of date, so its ranks are unobserved. With `only_responsive`, so are
        the ranks of an agent that has not replied in this round.
        """
        now, late = time.monotonic(), self._awaited if only_responsive else ()
        agents = (agent for member, agent in self._agents.items() if not member.lost and member not in late)
        node_snapshots = [
            (agent.node_snapshot, now - agent.offset) for agent in agents if agent.node_snapshot
        ]
        return WaitGraph(node_snapshots, self.hosts, secondary_failures)
