"""Measures how long ranks wait for each other, and finds a persistent straggler.

At sampled instants, a rank that has issued more calls in a group than another member is waiting for it. The
ranks that are behind, and wait in no other group, delay the job.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankrun.core.snapshots import RankProfile
from rankrun.diagnose.activity import describe_stack, locations, short_site
from rankrun.inrank.call_sites import is_user_file
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import host_names, name_hosts, name_ranks

# A rank scores a point for each collective that it delays, and loses several when another rank does. Equal
# ranks win by turns, so a high score is no chance. The score that is needed grows with the job's length.
_PENALTY = 4
_SUSPECT_SCORE = 5
_PROVEN_SCORE = 15
_MAX_SCORE = 60
_DELAYS_KEPT = 400
_MAX_STRAGGLERS = 64
# The share of the job's time that a straggler must cost over so many seconds. Rank 0 is allowed twice that,
# since it usually logs.
_COSTS = ((5.0, 0.25), (60.0, 0.1))
# A shorter delay is the scheduler's noise, however fast the steps are.
NOTICEABLE_SECONDS = 0.02
_MIN_PROFILES = 4
_PROFILES_KEPT = 200
_SITE_SHARE = 0.1
_MAX_SITES = 3
_MORE_CPU = 1.5


class GroupCounts(NamedTuple):
    """How many calls each of a group's ranks had issued at one instant.

    In a group that `is_pipeline`, members send to each other, and so arrive at different times by design.
    """

    key: str
    counts: Mapping[int, int]
    is_pipeline: bool = False


@dataclass
class _Streak:
    """The start and the length of each delay that a rank has caused lately."""

    score: int = 0
    delays: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_DELAYS_KEPT))


@dataclass(frozen=True)
class Lag:
    """Ranks that have kept the others waiting for `lost` of the last `seconds`."""

    ranks: tuple[int, ...]
    lost: float
    seconds: float
    is_persistent: bool


class LagTracker:
    """`waits` holds the seconds that each rank has waited for others."""

    def __init__(self, world_size: int) -> None:
        self.waits = [0.0] * world_size
        self.waiter = 0  # a rank that waited in the latest delay
        self._streaks: dict[int, _Streak] = {}
        self._delays = 0
        self._step: tuple[str, int] | None = None
        self._began = self._now = 0.0
        self._late: dict[int, float] = {}

    def record(self, at: float, seconds: float, groups: Iterable[GroupCounts]) -> None:
        """Takes the state at one instant, which stands for so many seconds."""
        waiting: set[int] = set()
        delayed = []
        for key, counts, is_pipeline in groups:
            self.waits += [0.0] * (max(counts) + 1 - len(self.waits))  # spawned ranks appear only now
            low = min(counts.values())
            behind = {rank for rank, count in counts.items() if count == low}
            waiting |= counts.keys() - behind
            if not is_pipeline and len(behind) <= min(len(counts) // 2, _MAX_STRAGGLERS):
                delayed.append(((key, low), behind))
        for rank in waiting:
            self.waits[rank] += seconds
        causes = ((step, behind - waiting) for step, behind in delayed if behind - waiting)
        step, late = next(causes, (None, set()))
        if step != self._step:
            self._end_delay()
            self._step, self._began = step, at
        for rank in late:
            self._late[rank] = self._late.get(rank, 0.0) + seconds
        self._now = at
        if late:
            self.waiter = min(waiting)

    def suspect(self) -> Lag | None:
        """Returns the ranks that seem to delay the job again and again, if that costs enough to matter."""
        scores = {rank: each.score for rank, each in self._streaks.items() if each.score >= _SUSPECT_SCORE}
        if not scores:
            return None
        worst = max(scores, key=lambda rank: (scores[rank], rank))
        delays = self._streaks[worst].delays
        lost, seconds = sum(length for _, length in delays), self._now - delays[0][0]
        # One long delay, such as a checkpoint, does not make a straggler.
        longest = max(length for _, length in delays)
        share = (lost - longest) / max(seconds - longest, NOTICEABLE_SECONDS)
        if worst == 0:
            share /= 2
        if share < min(cost for _, cost in _COSTS):
            return None
        needed = _PROVEN_SCORE + 2 * math.log2(max(1, self._delays - len(delays)) / _PROVEN_SCORE + 1)
        is_costly = any(seconds >= span and share >= cost for span, cost in _COSTS)
        ranks = tuple(sorted(rank for rank, score in scores.items() if score >= scores[worst] - _PENALTY))
        return Lag(ranks, min(lost, seconds), seconds, is_costly and scores[worst] >= int(needed))

    def _end_delay(self) -> None:
        if not self._late:
            return
        longest, self._delays = max(self._late.values()), self._delays + 1
        late = {rank: seconds for rank, seconds in self._late.items() if seconds > longest / 2}
        for rank in self._streaks.keys() - late.keys():
            self._streaks[rank].score -= _PENALTY
            if self._streaks[rank].score <= 0:
                del self._streaks[rank]
        for rank, seconds in late.items():
            streak = self._streaks.setdefault(rank, _Streak())
            streak.score = min(streak.score + 1, _MAX_SCORE)
            streak.delays.append((self._began, seconds))
        self._late = {}


class Comparison:
    """Samples of a suspected straggler, and of a `peer` that waits for it."""

    def __init__(self, rank: int, peer: int) -> None:
        self.rank, self.peer = rank, peer
        self._own: deque[RankProfile] = deque(maxlen=_PROFILES_KEPT)
        self._peers: deque[RankProfile] = deque(maxlen=_PROFILES_KEPT)

    def add(self, profiles: Iterable[RankProfile]) -> None:
        for profile in profiles:
            if profile.rank in (self.rank, self.peer):
                (self._own if profile.rank == self.rank else self._peers).append(profile)

    def explain(self, lag: Lag, delay: float, hosts: Mapping[int, str]) -> Finding | None:
        """Returns the warning, unless the samples are too few or show that the rank does nothing special."""
        if min(len(self._own), len(self._peers)) < _MIN_PROFILES:
            return None
        (cpu, queued), (peer_cpu, peer_queued) = _cpu_shares(self._own), _cpu_shares(self._peers)
        share = lag.lost / lag.seconds
        if queued - peer_queued >= share / 2 and cpu < _MORE_CPU * peer_cpu:
            return None  # it does the same work, and the host is merely short of CPUs
        own = _site_shares(self._own)
        # Hosts may keep the code in different directories.
        usual = {short_site(site): each for site, each in _site_shares(self._peers).items()}
        excess = {site: own[site] - usual.get(short_site(site), 0.0) for site in own}
        sites = [
            site for site in sorted(excess, key=lambda site: -excess[site]) if excess[site] >= _SITE_SHARE
        ]
        if not sites:
            return None
        where = [hosts[rank] for rank in lag.ranks if rank in hosts]
        who, keep = name_ranks(lag.ranks), "keeps" if len(lag.ranks) == 1 else "keep"
        lines = [
            f"{who} ({name_hosts(where)}) {keep} the others waiting, for {share:.0%} of the job's time",
            f"They waited {lag.lost:.1f} s of the last {lag.seconds:.1f} s, "
            f"typically {delay * 1000:.0f} ms at a time.",
            "",
            f"Where rank {self.rank} spends its time, in {len(self._own)} samples:",
            *(self._row(site, own[site], own[site] - excess[site]) for site in sites[:_MAX_SITES]),
            f"Its main thread uses {cpu:.0%} of a CPU, and that of rank {self.peer} uses {peer_cpu:.0%}.",
        ]
        fix = f"find out why this takes longer on {who}. No action is needed if the imbalance is intended."
        places = locations(sites[:_MAX_SITES])
        return Finding("rank-slow", "warning", "\n".join(lines), fix, lag.ranks, host_names(where), places)

    def _row(self, site: str, share: float, peer_share: float) -> str:
        profile = next(each for each in self._own if _site_of(each) == site)
        doing = describe_stack(profile.stack)
        note = "" if doing == "running" else f"{doing}; "
        return (
            f"  {share:4.0%}  {short_site(site)}  {profile.text}  ({note}rank {self.peer}: {peer_share:.0%})"
        )


def _site_of(profile: RankProfile) -> str:
    """Returns the user's innermost line, or else the innermost line."""
    sites = [frame.rpartition(":")[0] for frame in profile.stack]
    return next((site for site in sites if is_user_file(site)), "".join(sites[:1]))


def _site_shares(profiles: Sequence[RankProfile]) -> dict[str, float]:
    counts = Counter(_site_of(profile) for profile in profiles if profile.stack)
    return {site: count / len(profiles) for site, count in counts.items()}


def _cpu_shares(profiles: Sequence[RankProfile]) -> tuple[float, float]:
    first, last = profiles[0], profiles[-1]
    seconds = max(last.at - first.at, NOTICEABLE_SECONDS)
    return (last.cpu - first.cpu) / seconds, (last.queued - first.queued) / seconds
