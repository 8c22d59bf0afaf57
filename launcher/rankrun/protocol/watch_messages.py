"""The watch's part of the control protocol. A round is not a request: nothing waits for a slow agent."""

import base64
import functools
import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from rankrun.core.codec import decode, to_json
from rankrun.core.snapshots import Claim, Entry, Excerpt, NodeSnapshot, ProcessSnapshot, Wait

# An outlook as it travels. A node's ranks are mostly alike, so what they share is sent and read once.


@dataclass(frozen=True)
class Own:
    """What sets a process apart from the `shape` that it shares, which calls its groups "0", "1" and so on.

    `groups` index the node's keys. `times` are doubles in base 64: of its waits, then of its recent entries.
    """

    shape: int
    rank: int
    pid: int
    claimed: tuple[int, ...]
    groups: tuple[int, ...]
    times: str


@dataclass(frozen=True)
class PackedNodeSnapshot:
    """The `shapes` and `excerpts` are JSON text, since many nodes send the same, which is then read once."""

    rest: NodeSnapshot
    shapes: tuple[str, ...]
    excerpts: str
    keys: tuple[str, ...]
    processes: tuple[Own, ...]


def pack(node_snapshot: NodeSnapshot) -> PackedNodeSnapshot:
    keys: dict[str, int] = {}
    shapes: dict[str, int] = {}
    processes = []
    for view in node_snapshot.views:
        steps: tuple[Entry | Wait, ...] = (*view.recent, *view.gated, *view.waits)
        groups = dict.fromkeys([*view.tracks, *(step.group for step in steps)])
        shape = to_json(_shape(view, {group: str(n) for n, group in enumerate(groups)}))
        times = array("d", [*(wait.since for wait in view.waits), *(entry.at for entry in view.recent)])
        own = Own(
            shapes.setdefault(shape, len(shapes)),
            view.rank,
            view.pid,
            tuple(claim.rank for claim in view.claims),
            tuple(keys.setdefault(group, len(keys)) for group in groups),
            base64.b64encode(times).decode(),
        )
        processes.append(own)
    rest = replace(node_snapshot, views=(), excerpts={})
    return PackedNodeSnapshot(
        rest, tuple(shapes), to_json(node_snapshot.excerpts), tuple(keys), tuple(processes)
    )


def unpack(packed: PackedNodeSnapshot) -> NodeSnapshot:
    """Raises ValueError, LookupError or RecursionError if its parts do not fit together."""
    shapes = [_read(ProcessSnapshot, text) for text in packed.shapes]
    views = tuple(_view(shapes[own.shape], own, packed.keys) for own in packed.processes)
    return replace(packed.rest, views=views, excerpts=_read(dict[str, Excerpt], packed.excerpts))


@functools.lru_cache(maxsize=32)
def _read(kind: Any, text: str) -> Any:
    return decode(kind, json.loads(text))


def _shape(view: ProcessSnapshot, names: dict[str, str]) -> ProcessSnapshot:
    return replace(
        view,
        rank=0,
        pid=0,
        claims=tuple(replace(claim, rank=0) for claim in view.claims),
        tracks={names[group]: track for group, track in view.tracks.items()},
        recent=tuple(Entry(names[e.group], e.position, e.call, 0) for e in view.recent),
        gated=tuple(replace(entry, group=names[entry.group]) for entry in view.gated),
        waits=tuple(replace(wait, group=names[wait.group], since=0) for wait in view.waits),
    )


def _view(shape: ProcessSnapshot, own: Own, keys: Sequence[str]) -> ProcessSnapshot:
    groups = {str(n): keys[key] for n, key in enumerate(own.groups)}
    times = array("d", base64.b64decode(own.times))
    if len(times) != len(shape.waits) + len(shape.recent):
        raise ValueError("not one time for each wait and entry")
    claims, waits = zip(shape.claims, own.claimed, strict=True), zip(shape.waits, times, strict=False)
    changes = {
        "rank": own.rank,
        "pid": own.pid,
        "claims": tuple(
            Claim(c.world, c.size, rank, c.closed, c.state, c.host, c.place) for c, rank in claims
        ),
        "tracks": {groups[name]: track for name, track in shape.tracks.items()},
        "recent": _Recent(shape.recent, groups, times[len(shape.waits) :]),
        "gated": shape.gated and tuple(replace(entry, group=groups[entry.group]) for entry in shape.gated),
        "waits": tuple(
            Wait(groups[w.group], w.first, w.last, w.hold, w.known, at, w.queued) for w, at in waits
        ),
    }
    view = object.__new__(
        ProcessSnapshot
    )  # a frozen class's own constructor would take half of the time here
    vars(view).update(vars(shape), **changes)
    return view


class _Recent(Sequence[Entry]):
    """Entries are made when they are asked for, which for most ranks is never."""

    def __init__(self, shapes: Sequence[Entry], groups: dict[str, str], times: Sequence[float]) -> None:
        self._shapes, self._groups, self._times = shapes, groups, times

    def __len__(self) -> int:
        return len(self._shapes)

    def __iter__(self) -> Iterator[Entry]:
        return map(self._entry, self._shapes, self._times)

    @overload
    def __getitem__(self, at: int) -> Entry: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Entry]: ...
    def __getitem__(self, at: int | slice) -> Entry | Sequence[Entry]:
        if isinstance(at, slice):
            return tuple(map(self._entry, self._shapes[at], self._times[at]))
        return self._entry(self._shapes[at], self._times[at])

    def _entry(self, shape: Entry, at: float) -> Entry:
        return Entry(self._groups[shape.group], shape.position, shape.call, at)


# A device with work queued looks like one that is stuck in a collective, so this much of its time is excused.
BUSY_DEVICE_SECONDS = 60.0


@dataclass(frozen=True)
class Span:
    """A group's members agree up to `agreed`, and have all reached `reached`."""

    agreed: int
    reached: int


@dataclass(frozen=True)
class Poll:
    """Only a `close` look takes stacks, and is answered with an outlook."""

    round: int
    spans: dict[str, Span]
    close: bool


@dataclass(frozen=True)
class Standing:
    """A group on one node: its size, how many members are here, and the position of the hindmost.

    `digests` are of the calls within the span. Its first call was made between two times, last by `latest`.
    """

    size: int
    present: int
    low: int
    digests: tuple[int, ...] = ()
    earliest_at: float = 0.0
    latest_at: float = 0.0
    latest: int = -1


@dataclass(frozen=True)
class Gap:
    """Something that some ranks lack: the watch of a part of them, or a part of the planned job."""

    code: str
    text: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class PollReply:
    """It raises the `alarm` to ask for a close look. `outlook` is None where it has not changed.

    `waited` is the longest time for which a rank has surely waited for another, so that the timeout needs no
    diagnosis.
    """

    round: int
    clock: float
    standings: dict[str, Standing]
    alarm: bool
    node_snapshot: PackedNodeSnapshot | None = None
    gaps: tuple[Gap, ...] = ()
    waited: float = 0.0
