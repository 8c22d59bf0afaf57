"""The watch's messages in the control protocol.

The coordinator sends each agent a `Poll` in every round. Unlike a request, a poll never makes the coordinator
wait for a slow agent.
"""

import base64
import functools
import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

from rankrun.core.codec import decode, to_json
from rankrun.core.observations import Observation
from rankrun.core.snapshots import (
    CallRecord,
    NodeSnapshot,
    ProcessSnapshot,
    RankClaim,
    RankProfile,
    SourceExcerpt,
    SpawnedClaim,
    Wait,
)

# A device with a long queue of work looks like one that is stuck in a collective, so this much of its waiting
# time is not counted.
BUSY_DEVICE_SECONDS = 60.0
# What a snapshot shows: the ranks' "calls" and main threads; also their other "tasks"; those and a last look
# for work, before a "stall" is reported; or the tasks as they were when a signal "interrupted" the job.
SnapshotScope = Literal["calls", "tasks", "stall", "interrupted"]


@dataclass(frozen=True)
class CompareRange:
    """The positions of a group to compare next.

    Its members agree up to `agreed` and have all `reached` the end.
    """

    agreed: int
    reached: int


@dataclass(frozen=True)
class Poll:
    """The coordinator's query in one round.

    Only a `detailed` poll gets a snapshot back. The agent looks for work every `sample_seconds`, if that is
    not 0. It counts the calls as of each of `instants`, which are on its own clock, and samples the
    `profiled` ranks. If there are `spawned_worlds`, ranks are numbered as in those, except in the processes
    of a snapshot.
    """

    round: int
    ranges: dict[str, CompareRange]
    detailed: bool
    scope: SnapshotScope = "calls"
    sample_seconds: float = 0.0
    instants: tuple[float, ...] = ()
    profiled: tuple[int, ...] = ()
    spawned_worlds: tuple[str, ...] = ()


@dataclass(frozen=True)
class GroupProgress:
    """How far a group's members on one node have come.

    The group has `size` members, of which `present` are on this node. `low` is the position of the one that
    is furthest behind. `digests` are checksums of their calls within the `CompareRange`. They made the first
    call of that range between `earliest_at` and `latest_at`, and `latest` is the rank that made it last.

    All of them had made their first call by `first_at`, and the one at `low` by `low_at`. `counts` holds the
    calls that `ranks` had made at the poll's first instant, then at its second, and so on.
    """

    size: int
    present: int
    low: int
    digests: tuple[int, ...] = ()
    earliest_at: float = 0.0
    latest_at: float = 0.0
    latest: int = -1
    first_at: float = 0.0
    low_at: float = 0.0
    ranks: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    is_pipeline: bool = False


@dataclass(frozen=True)
class CallTotals:
    """How many calls of one kind a node's ranks have issued, and when they issued the first and the last."""

    count: int = 0
    first_at: float = 0.0
    last_at: float = 0.0


@dataclass(frozen=True)
class WorkReport:
    """When a node's ranks were last sampled in this pause, and when they were last seen to work.

    Each time is 0 if there is none. The job `is_held` by a debugger, or by a reader of its output.
    """

    sampled_at: float = 0.0
    worked_at: float = 0.0
    is_held: bool = False


@dataclass(frozen=True)
class CoverageGap:
    """A warning that some ranks are not fully watched, or that they form a smaller job than was planned."""

    code: str
    text: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class ProcessDelta:
    """What sets one process apart from the `template` that it shares with others.

    A template names its groups "0", "1" and so on, and `groups` gives their indexes in the node's `keys`.
    `times` holds doubles in base 64: first those of the process's waits, then those of its recent calls.
    """

    template: int
    rank: int
    pid: int
    claimed: tuple[int, ...]
    groups: tuple[int, ...]
    times: str


@dataclass(frozen=True)
class PackedNodeSnapshot:
    """A `NodeSnapshot` as it is sent. A node's ranks are mostly alike, so what they share is sent once.

    `templates` and `excerpts` are JSON text, because many nodes send the same text and it is then decoded
    only once.
    """

    rest: NodeSnapshot
    templates: tuple[str, ...]
    excerpts: str
    keys: tuple[str, ...]
    processes: tuple[ProcessDelta, ...]


@dataclass(frozen=True)
class PollReply:
    """An agent's answer to a `Poll`.

    `wants_snapshot` asks for a detailed poll. `node_snapshot` is None if it has not changed. `waited` is the
    longest time for which a rank has certainly been waiting, so that --hang-timeout works without a
    diagnosis. `calls` counts everything that the ranks record, and `transfers` their sends and receives.
    `claims` are listed only if some of them do not fit the launched ranks. Each of the `observations` is sent
    once.
    """

    round: int
    clock: float
    group_progress: dict[str, GroupProgress]
    wants_snapshot: bool
    node_snapshot: PackedNodeSnapshot | None = None
    gaps: tuple[CoverageGap, ...] = ()
    waited: float = 0.0
    calls: CallTotals = CallTotals()
    transfers: CallTotals = CallTotals()
    work: WorkReport = WorkReport()
    profiles: tuple[RankProfile, ...] = ()
    claims: tuple[SpawnedClaim, ...] = ()
    observations: tuple[Observation, ...] = ()


def pack(node_snapshot: NodeSnapshot) -> PackedNodeSnapshot:
    keys: dict[str, int] = {}
    templates: dict[str, int] = {}
    processes = []
    for snapshot in node_snapshot.processes:
        steps: tuple[CallRecord | Wait, ...] = (*snapshot.recent, *snapshot.gated, *snapshot.waits)
        groups = dict.fromkeys([*snapshot.histories, *(step.group for step in steps)])
        template = to_json(_template(snapshot, {group: str(n) for n, group in enumerate(groups)}))
        times = array(
            "d", [*(wait.since for wait in snapshot.waits), *(entry.at for entry in snapshot.recent)]
        )
        delta = ProcessDelta(
            templates.setdefault(template, len(templates)),
            snapshot.rank,
            snapshot.pid,
            tuple(claim.rank for claim in snapshot.claims),
            tuple(keys.setdefault(group, len(keys)) for group in groups),
            base64.b64encode(times).decode(),
        )
        processes.append(delta)
    rest = replace(node_snapshot, processes=(), excerpts={})
    return PackedNodeSnapshot(
        rest, tuple(templates), to_json(node_snapshot.excerpts), tuple(keys), tuple(processes)
    )


def unpack(packed: PackedNodeSnapshot) -> NodeSnapshot:
    """Reverses `pack`. Raises ValueError, LookupError or RecursionError if the parts do not fit together."""
    templates = [_decode_cached(ProcessSnapshot, text) for text in packed.templates]
    snapshots = tuple(_restore(templates[delta.template], delta, packed.keys) for delta in packed.processes)
    return replace(
        packed.rest, processes=snapshots, excerpts=_decode_cached(dict[str, SourceExcerpt], packed.excerpts)
    )


@functools.lru_cache(maxsize=32)
def _decode_cached(kind: Any, text: str) -> Any:
    return decode(kind, json.loads(text))


def _template(snapshot: ProcessSnapshot, names: dict[str, str]) -> ProcessSnapshot:
    return replace(
        snapshot,
        rank=0,
        pid=0,
        claims=tuple(replace(claim, rank=0) for claim in snapshot.claims),
        histories={names[group]: history for group, history in snapshot.histories.items()},
        recent=tuple(CallRecord(names[e.group], e.position, e.call, 0) for e in snapshot.recent),
        gated=tuple(replace(entry, group=names[entry.group]) for entry in snapshot.gated),
        waits=tuple(replace(wait, group=names[wait.group], since=0) for wait in snapshot.waits),
    )


def _restore(template: ProcessSnapshot, delta: ProcessDelta, keys: Sequence[str]) -> ProcessSnapshot:
    groups = {str(n): keys[key] for n, key in enumerate(delta.groups)}
    times = array("d", base64.b64decode(delta.times))
    if len(times) != len(template.waits) + len(template.recent):
        raise ValueError("the number of times does not match the number of waits and recent calls")
    claims = zip(template.claims, delta.claimed, strict=True)
    waits = zip(template.waits, times, strict=False)
    # The constructor of a frozen dataclass would take half of this function's time.
    snapshot = object.__new__(ProcessSnapshot)
    vars(snapshot).update(
        vars(template),
        rank=delta.rank,
        pid=delta.pid,
        claims=tuple(
            RankClaim(c.world, c.size, rank, c.closed, c.state, c.host, c.endpoint) for c, rank in claims
        ),
        histories={groups[name]: history for name, history in template.histories.items()},
        recent=_LazyEntries(template.recent, groups, times[len(template.waits) :]),
        gated=template.gated and tuple(replace(entry, group=groups[entry.group]) for entry in template.gated),
        waits=tuple(
            Wait(groups[w.group], w.first, w.last, w.blocking, w.known, at, w.queued) for w, at in waits
        ),
    )
    return snapshot


class _LazyEntries(Sequence[CallRecord]):
    """A process's recent calls, built on demand because those of most ranks are never read."""

    def __init__(
        self, templates: Sequence[CallRecord], groups: dict[str, str], times: Sequence[float]
    ) -> None:
        self._templates, self._groups, self._times = templates, groups, times

    def __len__(self) -> int:
        return len(self._templates)

    def __iter__(self) -> Iterator[CallRecord]:
        return map(self._entry, self._templates, self._times)

    @overload
    def __getitem__(self, at: int) -> CallRecord: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[CallRecord]: ...
    def __getitem__(self, at: int | slice) -> CallRecord | Sequence[CallRecord]:
        if isinstance(at, slice):
            return tuple(map(self._entry, self._templates[at], self._times[at]))
        return self._entry(self._templates[at], self._times[at])

    def _entry(self, template: CallRecord, at: float) -> CallRecord:
        return CallRecord(self._groups[template.group], template.position, template.call, at)
