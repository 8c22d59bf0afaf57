"""What a rank observes of its replicas, its data and its identity (see inrank/observations.py)."""

from dataclasses import dataclass, field
from typing import Literal

Topic = Literal["replicas", "batches", "workers", "sampler", "epoch", "splits", "metric", "variable"]


@dataclass(frozen=True)
class Fingerprint:
    """One replica of a parameter.

    `digest` is a checksum of its bits. The distance between two `sketch`es is roughly that between a few of
    their elements, whose norm is `size`. The sketch is empty if one is not finite. `epsilon` is the precision
    of its dtype, and `doubt` says why the parameter may not stay equal.
    """

    name: str
    digest: str
    sketch: tuple[float, ...]
    size: float
    epsilon: float
    doubt: str = ""


@dataclass(frozen=True)
class Observation:
    """One fact, from the `ranks` of one host that have observed the same.

    It is compared with those of its `peers` that have the same `key`. `step` counts an optimizer's steps or a
    program's calls, and `position` the collectives of its group. `sites` has the user's lines by their role,
    and `lines` has their text by site.
    """

    topic: Topic
    world: str
    subject: str
    peers: str
    ranks: tuple[int, ...]
    step: int = 0
    position: int = 0
    value: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    fingerprints: tuple[Fingerprint, ...] = ()
    sites: dict[str, str] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)
    host: str = ""

    @property
    def series(self) -> tuple[str, ...]:
        return self.topic, self.world, self.subject, self.peers

    @property
    def key(self) -> tuple[object, ...]:
        return *self.series, self.step, self.position
