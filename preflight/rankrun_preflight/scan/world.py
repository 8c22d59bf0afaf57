"""The job that the scan imagines, and what each question about it gives on the lanes."""

from collections.abc import Callable
from typing import NamedTuple

from rankrun_preflight.scan.values import LANES, WORLD_SIZE, Site, Value, Variation, constant, of_lanes


class World(NamedTuple):
    """The sample ranks. Unless it is `exact`, the job has any size above one."""

    ranks: tuple[int, ...] = (0, 1, 2, 3)
    per_host: int = 2
    size: int = 4
    exact: bool = False
    one_hash_seed: bool = False

    @classmethod
    def of(cls, size: int, per_host: int) -> "World":
        ranks = (0, 1, max(2, per_host) if per_host < size - 1 else 2, size - 1)
        return cls(tuple(min(rank, size - 1) for rank in ranks), per_host, size, True, True)

    def value(self, kind: str, site: Site, sure: bool) -> Value:
        """For a key of the table's `ranks`."""
        if kind in ("clock", "own-data"):
            return Value(variation=Variation("clock" if kind == "clock" else "data", (site,)))
        if kind == "group-rank":
            return Value((), (0, 1, 0, 1), Variation("group", (site,)))
        if kind == "world-size":
            return Value((), (self.size,) * LANES, marks=WORLD_SIZE)
        if kind == "distributed":
            return constant(True)
        of_rank: dict[str, Callable[[int], int]] = {
            "rank": lambda rank: rank,
            "local-rank": lambda rank: rank % self.per_host,
            "node-rank": lambda rank: rank // self.per_host,
            "is-first": lambda rank: rank == 0,
            "is-first-on-host": lambda rank: rank % self.per_host == 0,
            "is-last": lambda rank: rank == self.size - 1,
        }
        # Any job of several ranks has a rank 1, but not a second host, or a second rank on one.
        sure = sure and (self.exact or kind in ("rank", "is-first", "is-last"))
        return of_lanes(tuple(map(of_rank[kind], self.ranks)), Variation("rank", (site,), sure))
