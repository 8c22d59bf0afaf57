"""From the attempts of the mesh test to the hosts and links at fault."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rankrun_preflight.reachability.mesh import Attempt, Outcome, Pair

_SLOW_PACE = 0.25
_SLOWER_THAN_USUAL = 10
# A busy host is as late with a small exchange as with a large one; a slow link is not.
_SLOWER_THAN_ECHO = 20


@dataclass(frozen=True)
class Blame:
    """`hosts` have no working connection in one direction or both. `links` join hosts that work otherwise."""

    hosts: frozenset[int]
    links: frozenset[Pair]


def blame(bad: Collection[Pair], good: Collection[Pair]) -> Blame:
    can_send, can_receive = {source for source, _ in good}, {target for _, target in good}
    hosts = {target for source, target in bad if source in can_send and target not in can_receive}
    hosts |= {source for source, target in bad if source not in can_send and target in can_receive}
    rest = [pair for pair in bad if hosts.isdisjoint(pair)]
    # Where neither end is known to work, suspect the receiver: most filters act on what comes in.
    hosts |= {target for _, target in rest if target not in can_receive}
    return Blame(frozenset(hosts), frozenset(pair for pair in rest if hosts.isdisjoint(pair)))


def working(attempts: Sequence[Attempt]) -> set[Pair]:
    return {attempt.pair for attempt in attempts if attempt.outcome == "ok"}


def broken(attempts: Sequence[Attempt]) -> dict[Pair, Outcome]:
    """The pairs that failed twice and never worked, with how they last failed."""
    failures, good = Counter(attempt.pair for attempt in attempts if attempt.failed), working(attempts)
    return {a.pair: a.outcome for a in attempts if a.failed and failures[a.pair] > 1 and a.pair not in good}


def usual_pace(attempts: Sequence[Attempt]) -> float:
    """The faster quartile's, since one slow host in three spoils most pairs."""
    paces = sorted(pace for pace, _ in _best(attempts).values())
    return paces[len(paces) // 4] if paces else 0.0


def slow(attempts: Sequence[Attempt]) -> dict[Pair, float]:
    """The pairs that were far slower than the rest even at their best, with that pace."""
    limit = max(_SLOW_PACE, _SLOWER_THAN_USUAL * usual_pace(attempts))
    best = _best(attempts).items()
    return {pair: pace for pair, (pace, echo) in best if pace > max(limit, _SLOWER_THAN_ECHO * echo)}


def _best(attempts: Sequence[Attempt]) -> dict[Pair, tuple[float, float]]:
    best: dict[Pair, tuple[float, float]] = {}
    for attempt in attempts:
        if attempt.outcome == "ok":
            pace, echo = best.get(attempt.pair, (attempt.pace, attempt.echo))
            best[attempt.pair] = min(pace, attempt.pace), min(echo, attempt.echo)
    return best
