"""The coordinator's polls of its agents, and what they last said."""

import asyncio
import contextlib
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from rankrun.core.snapshots import NodeSnapshot
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.protocol.pool import Member
from rankrun.protocol.watch_messages import Poll, PollReply, Span, Standing, unpack
from rankrun_preflight.guard import Guard

# Compares the nodes' digests of each group's calls, so that no ledger travels while the ranks agree.

_SAMPLES = 200
_ENOUGH_SAMPLES = 4
# Less than this may be the error in comparing two hosts' clocks.
_LATE_SECONDS = 0.005
_PERSISTENT_SHARE = 0.6


class Digests:
    """`disputed` holds the groups whose members differ within their span, which stays put until `settle`."""

    def __init__(self) -> None:
        self.spans: dict[str, Span] = {}
        self.disputed: set[str] = set()
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)

    @property
    def is_current(self) -> bool:
        """Whether all that the ranks were last seen to have reached has been compared."""
        return all(span.agreed == span.reached for span in self.spans.values())

    def count(self, nodes: Iterable[tuple[Mapping[str, Standing], float]]) -> None:
        """Takes each node's standings, with what must be added to its clock to give ours."""
        by_group: dict[str, list[tuple[Standing, float]]] = {}
        for standings, offset in nodes:
            for group, standing in standings.items():
                by_group.setdefault(group, []).append((standing, offset))
        whole = {
            g: parts for g, parts in by_group.items() if sum(s.present for s, _ in parts) == parts[0][0].size
        }
        self.disputed &= whole.keys()
        self.spans = {group: self._next_span(group, parts) for group, parts in whole.items()}

    def settle(self, group: str) -> None:
        self.disputed.discard(group)
        self.spans[group] = Span(self.spans[group].reached, self.spans[group].reached)

    def slowest(self) -> tuple[int, float, float] | None:
        """The rank that is persistently last at collectives, its share of the waits, and its usual delay."""
        late = [(rank, delay) for rank, delay in self._arrivals if delay >= _LATE_SECONDS]
        if len(late) < max(_ENOUGH_SAMPLES, len(self._arrivals) // 5):
            return None
        rank = Counter(rank for rank, _ in late).most_common(1)[0][0]
        delays = [delay for each, delay in late if each == rank]
        share = len(delays) / len(late)
        is_persistent = share >= _PERSISTENT_SHARE and self._is_no_accident(len(delays), len(late))
        return (rank, share, sorted(delays)[len(delays) // 2]) if is_persistent else None

    @staticmethod
    def _is_no_accident(times: int, waits: int) -> bool:
        """Of two equal ranks, one is last about half of the time."""
        return bool(times - waits / 2 >= waits**0.5)

    def _next_span(self, group: str, parts: list[tuple[Standing, float]]) -> Span:
        span = self.spans.get(group, Span(0, 0))
        if group in self.disputed or len({digest for s, _ in parts for digest in s.digests}) > 1:
            self.disputed.add(group)
            return span
        # A span begins at the call that ranks were waiting in when they were polled.
        if span.agreed and all(standing.digests for standing, _ in parts):
            last_at, last = max((standing.latest_at + offset, standing.latest) for standing, offset in parts)
            self._arrivals.append((last, last_at - min(s.earliest_at + offset for s, offset in parts)))
        low = min(standing.low for standing, _ in parts)
        return Span(min(span.reached, low), low)


# Lets the estimate of a clock's offset follow its drift.
_DRIFT_PER_ROUND = 0.0001


@dataclass
class _Post:
    """`offset` turns its clock into ours, to within the quickest message that it has sent."""

    poll_reply: PollReply | None = None
    node_snapshot: NodeSnapshot | None = None
    offset: float = float("inf")


class Poller:
    def __init__(self, members: list[Member]) -> None:
        self.tally = Digests()
        self.hosts = {rank: member.node.host for member in members for rank in member.node.ranks}
        self._posts = {member: _Post() for member in members}
        self._round = 0
        self._gaps: dict[tuple[str, str], set[int]] = {}
        self._awaited: set[Member] = set()
        self._answered = asyncio.Event()

    @property
    def alarm(self) -> bool:
        poll_replys = (post.poll_reply for member, post in self._posts.items() if not member.lost)
        return bool(self.tally.disputed) or any(poll_reply and poll_reply.alarm for poll_reply in poll_replys)

    @property
    def gaps(self) -> dict[tuple[str, str], set[int]]:
        """The ranks that have each gap, by its code and its text."""
        for poll_reply in filter(None, (post.poll_reply for post in self._posts.values())):
            for gap in poll_reply.gaps:
                self._gaps.setdefault((gap.code, gap.text), set()).update(gap.ranks)
        return self._gaps

    @property
    def longest_wait(self) -> float:
        poll_replys = (post.poll_reply for member, post in self._posts.items() if not member.lost)
        return max((poll_reply.waited for poll_reply in poll_replys if poll_reply), default=0.0)

    def hear(self, member: Member, poll_reply: PollReply) -> None:
        post = self._posts[member]
        if poll_reply.node_snapshot:
            post.node_snapshot = None  # no proof rests on ranks that are unseen
            with Guard("reading a node's view of its ranks") as guard:
                post.node_snapshot = unpack(poll_reply.node_snapshot)
            if guard.fault:
                text = f"collectives are not watched, since {guard.note}"
                self._gaps.setdefault(("watch-limited", text), set()).update(member.node.ranks)
        post.offset = min(post.offset + _DRIFT_PER_ROUND, time.monotonic() - poll_reply.clock)
        if poll_reply.round == self._round:
            post.poll_reply = poll_reply
            self._awaited.discard(member)
            if not self._awaited:
                self._answered.set()

    async def call(self, close: bool, patience: float) -> bool:
        """Returns whether every agent answered in time. One that has left with its ranks done is excused."""
        self._round += 1
        self._awaited = {member for member in self._posts if not member.lost}
        self._answered.clear()
        for member in self._awaited:
            post = self._posts[member]
            groups = post.poll_reply.standings if post.poll_reply else ()
            spans = {group: self.tally.spans[group] for group in groups if group in self.tally.spans}
            member.link.send(Poll(self._round, spans, close))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._answered.wait(), patience)
        if any(not member.lost for member in self._awaited):
            return False
        present = ((post.poll_reply, post.offset) for member, post in self._posts.items() if not member.lost)
        self.tally.count((poll_reply.standings, offset) for poll_reply, offset in present if poll_reply)
        return True

    def wait_graph(self, fallen: Collection[int] = (), punctual: bool = False) -> WaitGraph:
        """Valid after a close round. What a lost agent last said is out of date, so its ranks are unseen.

        With `punctual`, so are those of an agent that has not answered this round.
        """
        now, late = time.monotonic(), self._awaited if punctual else ()
        posts = (post for member, post in self._posts.items() if not member.lost and member not in late)
        node_snapshots = [(post.node_snapshot, now - post.offset) for post in posts if post.node_snapshot]
        return WaitGraph(node_snapshots, self.hosts, fallen)
