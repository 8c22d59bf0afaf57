"""Lines up the lanes' collectives in columns."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from rankrun.diagnose.scene import Lane, Step

# Each lane's step, by the lane's index.
Column = dict[int, Step]
_Key = tuple[str, int]


def align(lanes: Sequence[Lane]) -> list[Column]:
    """Earliest first. Groups with no lane in common share a column, or 64 groups would make a staircase."""
    collectives: dict[_Key, Column] = defaultdict(dict)
    for index, lane in enumerate(lanes):
        for step in lane.steps:
            collectives[step.group, step.position][index] = step
    columns: dict[int, Column] = defaultdict(dict)
    filled: Counter[int | str] = Counter()  # how far from the right each lane and each group has come
    for key in _latest_first(lanes, collectives):
        tracks: list[int | str] = [key[0], *collectives[key]]
        depth = 1 + max(filled[track] for track in tracks)
        for track in tracks:
            filled[track] = depth
        columns[depth].update(collectives[key])
    return [columns[depth] for depth in sorted(columns, reverse=True)]


def _latest_first(lanes: Sequence[Lane], collectives: dict[_Key, Column]) -> Iterator[_Key]:
    """In each lane's and each group's own order. Where lanes contradict each other, time decides."""
    pairs = {(a, b) for a, b in pairwise(sorted(collectives)) if a[0] == b[0]}
    for lane in lanes:
        pairs.update(pairwise((step.group, step.position) for step in lane.steps))
    earlier: dict[_Key, list[_Key]] = defaultdict(list)
    later_ones = Counter(first for first, _ in pairs)
    for first, second in pairs:
        earlier[second].append(first)
    left = {
        key: (min(step.seconds_ago for step in steps.values()), -key[1], key)
        for key, steps in collectives.items()
    }
    ready = sorted(age for key, age in left.items() if not later_ones[key])
    while left:
        key = (heapq.heappop(ready) if ready else min(left.values()))[-1]
        del left[key]
        yield key
        for first in earlier[key]:
            later_ones[first] -= 1
            if not later_ones[first] and first in left:
                heapq.heappush(ready, left[first])
