"""Arranges hosts in rounds of pairs. No host is in two pairs of a round, so a round's pairs run at once."""

from collections.abc import Iterable

from rankrun_preflight.benchmark.measurements import Pair


def pair_of(first: int, second: int) -> Pair:
    return min(first, second), max(first, second)


def first_rounds(hosts: int, most: int) -> list[list[Pair]]:
    """At most `most` rounds of a round-robin tournament, in each of which a host has a new partner."""
    seats = hosts + hosts % 2  # whoever meets the extra seat sits the round out
    circle = seats - 1
    rounds = []
    for turn in range(min(most, circle)):
        facing = [((turn + step) % circle, (turn - step) % circle) for step in range(1, seats // 2)]
        rounds.append([pair_of(*pair) for pair in [(turn, circle), *facing] if max(pair) < hosts])
    return [pairs for pairs in rounds if pairs]


def in_rounds(pairs: Iterable[Pair], most: int) -> list[list[Pair]]:
    """Puts each pair into the first round that has room. Those that fit none of `most` are left out."""
    rounds: list[list[Pair]] = [[] for _ in range(most)]
    busy: list[set[int]] = [set() for _ in range(most)]
    for pair in dict.fromkeys(pairs):
        for chosen, hosts in zip(rounds, busy, strict=True):
            if hosts.isdisjoint(pair):
                chosen.append(pair)
                hosts.update(pair)
                break
    return [chosen for chosen in rounds if chosen]
