"""The facts of the mesh test, in which hosts dial each other on random ports and send a payload."""

import ipaddress
import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

# Who dials whom, by position. The payload goes the same way.
Pair = tuple[int, int]
# `unsure` says nothing about the network: one of the two launchers was busy, or at fault.
Outcome = Literal["ok", "silent", "rejected", "stalled", "unsure"]
Transport = Literal["gloo", "nccl", "unknown"]


@dataclass(frozen=True)
class MeshEndpoint:
    """Where one launcher listens for the test. Without an `address` it takes no part.

    Launchers with the same `network` share a loopback. `origin` says how the address was chosen, and `guess`
    why the framework might choose another. It is `proven` if the control connection uses it too.
    `cured_with` is the interface that gloo was given in place of loopback.
    """

    network: str = ""
    address: str = ""
    port: int = 0
    transport: Transport = "unknown"
    origin: str = ""
    guess: str = ""
    proven: bool = False
    cured_with: str = ""

    def __post_init__(self) -> None:
        if self.address:
            ipaddress.ip_address(self.address)
        if not 0 <= self.port < 1 << 16:
            raise ValueError("no such port")

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.address)


@dataclass(frozen=True)
class Attempt:
    """`pace` is the seconds that a MiB took, and `echo` those that a small exchange took."""

    source: int
    target: int
    outcome: Outcome
    pace: float = 0.0
    echo: float = 0.0

    @property
    def pair(self) -> Pair:
        return self.source, self.target

    @property
    def failed(self) -> bool:
        return self.outcome not in ("ok", "unsure")


def is_loopback(address: str) -> bool:
    return bool(address) and ipaddress.ip_address(address).is_loopback


# Who dials whom. No host makes or takes more than a fixed number of connections in a round.


ALL_PAIRS_UP_TO = 16
MAX_PARTNERS = 16
_WITNESSES_EACH, _SUSPECTS_EACH = 2, 8


def first_pairs(hosts: int) -> list[Pair]:
    """Each pair in both directions. In a large job: a neighbour, a host some racks on, and a far one."""
    steps = range(1, hosts) if hosts <= ALL_PAIRS_UP_TO else (1, math.isqrt(hosts), hosts // 2)
    pairs = {(host, (host + step) % hosts) for host in range(hosts) for step in steps}
    return sorted(pairs | {(target, source) for source, target in pairs})


def second_pairs(attempts: Sequence[Attempt]) -> list[Pair]:
    """What failed is tried again, and a host that may only have had bad partners gets sound ones."""
    worked = [attempt for attempt in attempts if attempt.outcome == "ok"]
    failed = {attempt.pair for attempt in attempts if attempt.failed}
    sound = {attempt.source for attempt in worked} & {attempt.target for attempt in worked}
    involved = {host for pair in failed for host in pair}
    witnesses = sorted(sound, key=lambda host: (host in involved, host))
    turns = itertools.chain.from_iterable(itertools.repeat(witnesses, _SUSPECTS_EACH))
    fresh = {
        pair
        for suspect in sorted(involved - sound)
        for witness in itertools.islice(turns, _WITNESSES_EACH)
        for pair in ((suspect, witness), (witness, suspect))
    }
    return sorted(failed | (fresh - {attempt.pair for attempt in worked}))


# From the attempts of the mesh test to the hosts and links at fault.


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
