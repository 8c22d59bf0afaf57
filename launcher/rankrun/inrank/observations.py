"""Notes the facts from which the coordinator tells that a job runs, but computes the wrong thing.

They travel as events in the ring buffer, and core/observations.py describes their fields. No content of a
sample is among them, only checksums.
"""

import functools
import math
import sys
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from . import call_sites, gaps, recorder
from .import_hooks import AT_START

# A sample of the replicas takes this many tensors at most, and the next sample takes others.
TENSORS_PER_SAMPLE = 32
# The numbers from the middle of a tensor that show by how much two replicas differ.
WINDOW = 64
_GROWTH, _LONGEST_GAP = 1.4, 4096
_PROJECTIONS = 3
_SIGNS = [
    [1 - (zlib.adler32(b"%d" % zlib.crc32(b"%d %d" % (k, n))) & 2) for n in range(WINDOW)]
    for k in range(_PROJECTIONS)
]
_TIMES_PER_METRIC, _MAX_METRICS = 3, 512
_occurrences: "Counter[Hashable]" = Counter()
_metrics: "Counter[str]" = Counter()


class Detector(gaps.Guard):
    """The guard around one detector. It is off after a fault, or if `--skip` names all of its `codes`."""

    def __init__(self, consequence: str, *codes: str) -> None:
        super().__init__(consequence)
        self._codes = codes

    @functools.cached_property
    def is_on(self) -> bool:
        """It is not asked before the rank has its own variables."""
        return not are_skipped(self._codes)

    def __exit__(self, kind: object, error: "BaseException | None", trace: object) -> bool:
        if error is None:
            return False
        self.is_on = False
        return super().__exit__(kind, error, trace)


metric_names = Detector("the names of metrics are not compared", "metric-names-differ")


def are_skipped(codes: "Sequence[str]") -> bool:
    return "RANKRUN_SKIPPED" in AT_START and set(codes) <= set(AT_START["RANKRUN_SKIPPED"].split(","))


def note(topic: str, world: recorder.World, peers: "Sequence[int] | None" = None, **fields: Any) -> None:
    """Records an observation, which is compared with those of `peers`, or by default of the whole world."""
    if records := recorder.current:
        listed = None if peers is None or len(peers) == world.size else sorted(peers)
        records.note("observed", number=world.number, topic=topic, peers=listed, **fields)


def note_metric(world: recorder.World, peers: "Sequence[int]", call: str, name: str, site: str) -> None:
    """Records the name under which a collective reduces a metric, the first few times."""
    if _metrics[name] < _TIMES_PER_METRIC and len(_metrics) < _MAX_METRICS:
        _metrics[name] += 1
        note("metric", world, peers, subject=call, value=name[:200], sites={"metric": site})


def identify(*traits: object) -> str:
    """Returns a name that the same object has on other ranks: its traits, and how many had them before."""
    name = checksum(traits)
    _occurrences[name] += 1
    return f"{name}#{_occurrences[name]}"


def checksum(value: object) -> str:
    return f"{zlib.crc32(value if isinstance(value, bytes) else repr(value).encode()):08x}"


def caller() -> str:
    """The user's line that has led here, as "file:line"."""
    return next((f"{file}:{line}" for file, line in call_sites.call_site(sys._getframe(1))[0]), "")


class Schedule:
    """Counts steps from 0, and picks the first few and then ever fewer of them."""

    __slots__ = ("_next", "_samples", "is_due", "step")

    def __init__(self) -> None:
        self.step, self._next, self._samples, self.is_due = -1, 0, 0, False

    def advance(self) -> bool:
        """Counts a step, and returns whether it is to be sampled."""
        self.step += 1
        self.is_due = self.step >= self._next
        if self.is_due:
            self._next = min(math.ceil(self.step * _GROWTH) or 1, self.step + _LONGEST_GAP)
            self._samples += 1
        return self.is_due

    def share_of(self, tensors: "Sequence[Any]") -> "Sequence[Any]":
        stride = math.ceil(len(tensors) / TENSORS_PER_SAMPLE) or 1
        return tensors[(self._samples - 1) % stride :: stride]


def fingerprint(name: str, digest: str, window: "Sequence[float]", epsilon: float) -> "dict[str, Any]":
    """The fields of a `Fingerprint`. The sketch keeps distances between windows, roughly, and no value."""
    size = math.sqrt(sum(value * value for value in window))
    sketch = [sum(map(float.__mul__, window, signs)) / math.sqrt(_PROJECTIONS) for signs in _SIGNS]
    if not math.isfinite(size):
        size, sketch = 0.0, []
    return {"name": name, "digest": digest, "sketch": sketch, "size": size, "epsilon": epsilon}
