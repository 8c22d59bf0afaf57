"""Polls the agents for the coordinator, and keeps their latest replies."""

import asyncio
import contextlib
import random
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from rankrun.core.observations import Observation
from rankrun.core.snapshots import NodeSnapshot, RankProfile
from rankrun.diagnose.lag import GroupCounts, LagTracker
from rankrun.diagnose.spawned import SpawnedRanks, find_spawned_ranks
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.protocol.pool import Member
from rankrun.protocol.watch_messages import (
    CompareRange,
    GroupProgress,
    Poll,
    PollReply,
    SnapshotScope,
    WorkReport,
    unpack,
)
from rankrun_preflight.guard import Guard

REPLY_SECONDS = 3.0
_SAMPLES = 200
_ENOUGH_SAMPLES = 4
# A smaller delay may just be the error in comparing two hosts' clocks.
_LATE_SECONDS = 0.005
_PERSISTENT_SHARE = 0.6
# Lets the estimate of a clock's offset follow that clock's drift.
_CLOCK_DRIFT_PER_ROUND = 0.0001
# The ranks' waits are sampled at so many instants between two polls, and at one in a large job.
_INSTANTS = 4
_LARGE_JOB_RANKS = 256
# The records of a longer time may be gone, and the job may have been suspended.
_MAX_SPAN_SECONDS = 5.0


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

    def typical_delay(self, ranks: Collection[int]) -> float:
        """Returns the median of the seconds by which these ranks were late, when one of them came last."""
        delays = sorted(delay for rank, delay in self._arrivals if rank in ranks)
        return delays[len(delays) // 2] if delays else 0.0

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
    """Polls all agents of an attempt, one round at a time.

    `sample_seconds` and `profiled` are passed on in each `Poll`. The times that it returns are on our clock.
    `launched_hosts` has the host of each launched rank. If those have `spawned` the job's ranks, all that is
    returned names the latter, except for `gaps`.
    """

    def __init__(self, members: list[Member], is_wrapped: bool = False) -> None:
        self.digests = Digests()
        self._is_wrapped = is_wrapped
        self.launched_hosts = {rank: member.node.host for member in members for rank in member.node.ranks}
        self.spawned: SpawnedRanks | None = None
        self.has_claims = False
        self.observations: list[Observation] = []  # those that the watch has yet to take
        self._absent: deque[set[int]] = deque([set()], maxlen=2)
        self._agents = {member: _AgentState() for member in members}
        self.lags = LagTracker(max(self.hosts, default=-1) + 1)
        self.sample_seconds = 0.0
        self.profiled: tuple[int, ...] = ()
        self._polled_at = time.monotonic()
        self._round = 0
        self._gaps: dict[tuple[str, str], set[int]] = {}
        self._awaited: set[Member] = set()
        self._answered = asyncio.Event()

    @property
    def hosts(self) -> Mapping[int, str]:
        return self.spawned.hosts if self.spawned else self.launched_hosts

    @property
    def unseen(self) -> set[int]:
        """The spawned ranks that take part in the job, and that no agent has seen in two rounds."""
        return set.intersection(*self._absent)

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

    @property
    def profiles(self) -> list[RankProfile]:
        return [profile for poll_reply, _ in self._replies() for profile in poll_reply.profiles]

    def issued_calls(self) -> tuple[int, float]:
        """Returns how many calls all ranks have issued, a rendezvous included, and the time of the last."""
        totals = [
            (poll_reply.calls, offset) for poll_reply, offset in self._replies() if poll_reply.calls.count
        ]
        last_at = max((calls.last_at + offset for calls, offset in totals), default=0.0)
        return sum(calls.count for calls, _ in totals), last_at

    def finished_calls(self) -> tuple[int, float, float]:
        """Counts the collectives and transfers that all members have made, with the first and last time."""
        reached = {group: each.reached for group, each in self.digests.ranges.items() if each.reached}
        firsts: dict[str, float] = {}
        transfers, last_at = 0, 0.0
        for poll_reply, offset in self._replies():
            for group, progress in poll_reply.group_progress.items():
                if group in reached:
                    firsts[group] = max(firsts.get(group, 0.0), progress.first_at + offset)
                    if progress.low == reached[group]:
                        last_at = max(last_at, progress.low_at + offset)
            if (totals := poll_reply.transfers).count:
                firsts[""] = max(firsts.get("", 0.0), totals.first_at + offset)
                transfers, last_at = transfers + totals.count, max(last_at, totals.last_at + offset)
        first_at = min(firsts.values(), default=0.0)
        return sum(reached.values()) + transfers // 2, first_at, max(first_at, last_at)

    def work(self) -> WorkReport | None:
        """Joins the nodes' reports. Returns None until every node has compared two samples."""
        reports = [(poll_reply.work, offset) for poll_reply, offset in self._replies()]
        if not (reports and all(work.sampled_at for work, _ in reports)):
            return None
        return WorkReport(
            min(work.sampled_at + offset for work, offset in reports),
            max((work.worked_at + offset for work, offset in reports if work.worked_at), default=0.0),
            any(work.is_held for work, _ in reports),
        )

    def hear(self, member: Member, poll_reply: PollReply) -> None:
        """Records an agent's reply."""
        agent = self._agents[member]
        self.observations += (replace(each, host=member.node.host) for each in poll_reply.observations)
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

    async def poll(self, detailed: bool, timeout: float, scope: SnapshotScope = "calls") -> bool:
        """Runs one round, and returns whether every agent replied in time.

        Agents that have left do not count.
        """
        worlds = self._spawned_worlds()
        all_replied = await self._poll(detailed, timeout, scope)
        claims = [
            each for agent in self._agents.values() if agent.poll_reply for each in agent.poll_reply.claims
        ]
        self.has_claims = bool(claims)
        with Guard("numbering the spawned ranks"):
            self.spawned = find_spawned_ranks(
                claims, self.launched_hosts, self.digests.disputed, self._is_wrapped
            )
            self._absent.append(self._absent_ranks() if all_replied else set())
        if all_replied and scope != "calls" and worlds != self._spawned_worlds():  # the tasks are misnumbered
            return await self._poll(detailed, timeout, scope)
        return all_replied

    def _absent_ranks(self) -> set[int]:
        """A second call in the group of all ranks shows that they have all joined, even with NCCL."""
        if not self.spawned or any(member.lost for member in self._agents):
            return set()
        worlds, size = tuple(f"{world}/" for world in self.spawned.worlds), len(self.hosts)
        groups = (each for reply, _ in self._replies() for each in reply.group_progress.items())
        has_formed = any(
            key.startswith(worlds) and each.size == size and each.low > 1 for key, each in groups
        )
        return self.hosts.keys() - self.spawned.launchers.keys() if has_formed else set()

    def _spawned_worlds(self) -> tuple[str, ...]:
        return self.spawned.worlds if self.spawned else ()

    async def _poll(self, detailed: bool, timeout: float, scope: SnapshotScope) -> bool:
        self._round += 1
        self._awaited = {member for member in self._agents if not member.lost}
        self._answered.clear()
        (instants, seconds_each), worlds = self._next_instants(), self._spawned_worlds()
        for member in self._awaited:
            agent = self._agents[member]
            groups = agent.poll_reply.group_progress if agent.poll_reply else ()
            ranges = {group: self.digests.ranges[group] for group in groups if group in self.digests.ranges}
            own = tuple(at - agent.offset for at in instants) if agent.poll_reply else ()
            member.link.send(
                Poll(self._round, ranges, detailed, scope, self.sample_seconds, own, self.profiled, worlds)
            )
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._answered.wait(), timeout)
        if any(not member.lost for member in self._awaited):
            return False
        if scope != "interrupted":
            self.digests.compare(
                (poll_reply.group_progress, offset) for poll_reply, offset in self._replies()
            )
            with Guard("measuring the ranks' waits"):
                for index, at in enumerate(instants):
                    self.lags.record(at, seconds_each, self._counts_at(index))
        return True

    def _replies(self) -> list[tuple[PollReply, float]]:
        agents = (agent for member, agent in self._agents.items() if not member.lost)
        return [(agent.poll_reply, agent.offset) for agent in agents if agent.poll_reply]

    def _next_instants(self) -> tuple[list[float], float]:
        """Returns instants since the last poll, and the seconds that each stands for.

        They are random, so that they cannot fall into step with the job.
        """
        now, count = time.monotonic(), _INSTANTS if len(self.hosts) < _LARGE_JOB_RANKS else 1
        began, self._polled_at = self._polled_at, now
        if now - began > _MAX_SPAN_SECONDS:
            return [], 0.0
        seconds = (now - began) / count
        return [began + (index + random.random()) * seconds for index in range(count)], seconds

    def _counts_at(self, index: int) -> list[GroupCounts]:
        counts: dict[str, dict[int, int]] = {}
        pipelines = set()
        for poll_reply, _ in self._replies():
            for group, progress in poll_reply.group_progress.items():
                if progress.counts and group in self.digests.ranges:
                    own = progress.counts[index * len(progress.ranks) :]
                    counts.setdefault(group, {}).update(zip(progress.ranks, own, strict=False))
                if progress.is_pipeline:
                    pipelines.add(group)
        return [GroupCounts(group, each, group in pipelines) for group, each in counts.items() if each]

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
        return WaitGraph(node_snapshots, self.launched_hosts, secondary_failures, self.spawned)
