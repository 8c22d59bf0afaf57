"""The agent's side of the watch: it reads what its ranks record and answers the coordinator's polls."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rankrun.core.snapshots import (
    Call,
    CallHistory,
    CallRecord,
    Condition,
    NodeSnapshot,
    ProcessSnapshot,
    Wait,
)
from rankrun.inrank.call_sites import LIBRARY, USER, is_user_file, kind_of
from rankrun.protocol.connection import MAX_MESSAGE_BYTES, Connection, encode
from rankrun.protocol.watch_messages import (
    BUSY_DEVICE_SECONDS,
    CompareRange,
    CoverageGap,
    GroupProgress,
    Poll,
    PollReply,
    pack,
)
from rankrun.watch.process import (
    DEAD,
    STOPPED,
    TRACED,
    ZOMBIE,
    WatchedProcess,
    ranks_with_unwatched_processes,
    state_of,
)
from rankrun.watch.reader import CONTEXT_CALLS, CallReader, CallSequence, WorldNames
from rankrun.watch.source import SourceCache
from rankrun_preflight.guard import Guard
from rankrun_preflight.ranksets import Node

_MAX_FRAMES = 60
_MAX_CALLS = 8192
_ANSWER_SECONDS = 0.3
# A wait that is seen in two polls in a row is worth a detailed poll.
_SNAPSHOT_AFTER_SECONDS = 0.2
_ENDED_KEPT_PER_RANK = 8
_MAX_GAPS = 8
_HALTED = (STOPPED, TRACED)


class Collector:
    """Collects the state of one node's processes. `main_pids` returns the process id of each running rank."""

    def __init__(
        self,
        node: Node,
        world_names: WorldNames,
        main_pids: Callable[[], dict[int, int]],
        redact: Callable[[str], str],
    ) -> None:
        self._node, self._world_names, self._main_pids, self._redact = node, world_names, main_pids, redact
        self._sources = SourceCache(redact)
        self._processes: list[WatchedProcess] = []
        self._node_snapshot: NodeSnapshot | None = None
        self._gated_calls = 0
        self._poll: Poll | None = None
        self._answering: asyncio.Task[None] | None = None
        self._gaps: dict[tuple[str, str], set[int]] = {}

    def process_for(self, local_rank: int, pid: int) -> WatchedProcess:
        """Returns the record of a rank's process, and creates it if the process is new."""
        for process in self._processes:
            if process.pid == pid and not process.ended:
                return process
        self._processes.append(
            WatchedProcess(local_rank, pid, lambda file: CallReader(file, self._world_names, self._redact))
        )
        return self._processes[-1]

    def note_gap(self, text: str, local_rank: int | None = None, code: str = "watch-limited") -> None:
        """Records a warning about one rank, or about all ranks of this node, for the next reply."""
        ranks = self._node.ranks if local_rank is None else [self._node.first_rank + local_rank]
        if (code, text) in self._gaps or len(self._gaps) < _MAX_GAPS:
            self._gaps.setdefault((code, text), set()).update(ranks)

    def take(self, poll: Poll, connection: Connection) -> None:
        """Answers a poll in the background. Of the polls that arrive meanwhile, only the last is answered."""
        self._poll = poll
        if self._answering is None or self._answering.done():
            self._answering = asyncio.create_task(self._answer_all(connection))

    def close(self) -> None:
        for process in self._processes:
            process.end()

    async def _answer_all(self, connection: Connection) -> None:
        while poll := self._poll:
            self._poll = None
            with Guard("the watch's poll") as guard:
                poll_reply = await self._answer(poll)
            if guard.fault:
                # An empty snapshot marks the ranks as unobserved, so that no proof can rest on them.
                self.note_gap(f"collectives are not watched, since {guard.note}")
                self._node_snapshot = NodeSnapshot(self._node.host)
                poll_reply = PollReply(poll.round, time.monotonic(), {}, False, pack(self._node_snapshot))
            with Guard("timing the waits"):
                poll_reply = replace(poll_reply, waited=self._longest_wait())
            connection.send(
                replace(poll_reply, gaps=tuple(CoverageGap(*gap, tuple(r)) for gap, r in self._gaps.items()))
            )

    async def _answer(self, poll: Poll) -> PollReply:
        processes = await self._refresh(poll.detailed)
        group_progress = self._group_progress(processes, poll.ranges)
        node_snapshot = None
        if poll.detailed:
            node_snapshot = await asyncio.to_thread(self._take_snapshot, processes, self._main_pids(), poll)
        changed = pack(node_snapshot) if node_snapshot and node_snapshot != self._node_snapshot else None
        self._node_snapshot = node_snapshot or self._node_snapshot
        poll_reply = PollReply(
            poll.round, time.monotonic(), group_progress, self._wants_snapshot(processes), changed
        )
        if changed and len(encode(poll_reply)) > MAX_MESSAGE_BYTES:
            raise ValueError("the recorded calls are too large to send")
        return poll_reply

    def _longest_wait(self) -> float:
        now, longest = time.monotonic(), 0.0
        for process in self._processes:
            sequences = process.call_reader.sequences if process.call_reader else {}
            for wait in process.sample.get("waits", ()):
                if wait["known"] and wait["hold"] != "none" and (sequence := sequences.get(wait["group"])):
                    allowance = BUSY_DEVICE_SECONDS if sequence.group.runs_ahead else 0
                    longest = max(longest, now - process.since(wait) - allowance)
        return longest

    async def _refresh(self, detailed: bool) -> list[WatchedProcess]:
        """Samples all processes and reads their new records.

        Returns the processes that are still of interest.
        """
        asked = [process for process in self._processes if process.ask(detailed)]
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_all_answered(asked), _ANSWER_SECONDS)
        if detailed:
            silent = (
                p for p in self._processes if p.is_silent and not (p.call_reader and p.call_reader.exiting)
            )
            running = (p for p in silent if state_of(p.pid) not in _HALTED)
            await asyncio.gather(*(process.dump_stack() for process in running))
        # Processes are read in the order in which they started, and so in which they claimed their ranks.
        for process in self._processes:
            if process.is_disconnected and state_of(process.pid) in (DEAD, ZOMBIE):
                process.end()
            elif process.call_reader:
                process.call_reader.read()
            if process.call_reader and process.call_reader.fault:
                self.note_gap(
                    f"collectives are not watched, since {process.call_reader.fault}", process.local_rank
                )
        ended = [process for process in self._processes if process.ended and process.call_reader]
        kept = ended[-_ENDED_KEPT_PER_RANK * self._node.nproc :]
        self._processes = [process for process in self._processes if not process.ended or process in kept]
        return list(self._processes)

    def _group_progress(
        self, processes: list[WatchedProcess], ranges: Mapping[str, CompareRange]
    ) -> dict[str, GroupProgress]:
        by_group: dict[str, list[tuple[int, CallSequence]]] = {}
        for process in processes:
            for sequence in process.call_reader.sequences.values() if process.call_reader else ():
                if sequence.is_compared:
                    by_group.setdefault(sequence.key, []).append((self._rank(process), sequence))
        return {
            key: _progress_of(members, ranges.get(key, CompareRange(0, 0)))
            for key, members in by_group.items()
        }

    def _wants_snapshot(self, processes: list[WatchedProcess]) -> bool:
        gated, self._gated_calls = (
            self._gated_calls,
            sum(len(p.call_reader.gated) for p in processes if p.call_reader),
        )
        overdue = time.monotonic() - _SNAPSHOT_AFTER_SECONDS
        waits = ((p, wait) for p in processes for wait in p.sample.get("waits", ()) if wait["hold"] != "none")
        return self._gated_calls > gated or any(process.since(wait) < overdue for process, wait in waits)

    def _take_snapshot(
        self, processes: list[WatchedProcess], main_pids: dict[int, int], poll: Poll
    ) -> NodeSnapshot:
        """Builds the node's snapshot. It runs in a thread, because the source may be on slow storage."""
        snapshots = [
            _snapshot_of(p, self._rank(p), main_pids.get(self._rank(p)) == p.pid, poll.ranges, self._sources)
            for p in processes
        ]
        sites = {site for snapshot in snapshots for call in snapshot.calls for site in call.site}
        sites |= {site for snapshot in snapshots for site in snapshot.site}
        sequences = (each for p in processes if p.call_reader for each in p.call_reader.sequences.values())
        groups = {sequence.key: sequence.group for sequence in sequences}
        node_snapshot = NodeSnapshot(
            self._node.host,
            tuple(snapshots),
            groups,
            {site: self._sources.excerpt(site) for site in sorted(sites) if is_user_file(site)},
            ended=tuple(rank for rank in self._node.ranks if rank not in main_pids),
            unobserved=tuple(main_pids),
        )
        # Only a world that is still forming can be joined, which spares most walks over the process tree.
        if snapshots and all(_has_formed(each) for each in snapshots if each.condition != "ended"):
            return node_snapshot
        unwatched = ranks_with_unwatched_processes(main_pids, {p.pid for p in processes if not p.ended})
        return replace(node_snapshot, unobserved=tuple(sorted(unwatched)))

    def _rank(self, process: WatchedProcess) -> int:
        return self._node.first_rank + process.local_rank


async def _all_answered(processes: list[WatchedProcess]) -> None:
    for process in processes:
        await process.answered.wait()


def _progress_of(members: list[tuple[int, CallSequence]], compare_range: CompareRange) -> GroupProgress:
    for _, sequence in members:
        sequence.forget_before(compare_range.agreed - CONTEXT_CALLS)
    progress = GroupProgress(members[0][1].size, len(members), min(sequence.count for _, sequence in members))
    digests = {sequence.digest(compare_range.agreed, compare_range.reached) for _, sequence in members}
    if compare_range.reached <= compare_range.agreed or None in digests:
        return progress
    arrivals = sorted((s.times[compare_range.agreed + 1 - s.first], rank) for rank, s in members)
    return replace(
        progress,
        digests=tuple(sorted(digest or 0 for digest in digests)),
        earliest_at=arrivals[0][0],
        latest_at=arrivals[-1][0],
        latest=arrivals[-1][1],
    )


def _has_formed(snapshot: ProcessSnapshot) -> bool:
    """Whether a process's world is complete.

    With NCCL, a world may lack members until its first collective.
    """
    is_in = any(claim.state == "joined" for claim in snapshot.claims)
    return (
        is_in
        and all(claim.state != "joining" for claim in snapshot.claims)
        and all(w.first != 1 for w in snapshot.waits)
    )


def _snapshot_of(
    process: WatchedProcess,
    rank: int,
    is_main: bool,
    ranges: Mapping[str, CompareRange],
    sources: SourceCache,
) -> ProcessSnapshot:
    """Converts what is known about a process to the form that the coordinator receives."""
    sample, condition = process.sample, _condition_of(process)
    frames = [] if condition in ("exiting", "ended") else process.stack
    kept = [frame for depth, frame in enumerate(frames) if depth < _MAX_FRAMES or is_user_file(frame[0])]
    waiting_frames = [*frames, *sample.get("awaited_stack", ())]
    snapshot = ProcessSnapshot(
        rank,
        process.pid,
        condition,
        is_main,
        is_only_caller=sample.get("alone", False),
        awaits_child=sample.get("awaits_child", False),
        stack=tuple("{}:{}:{}".format(*frame) for frame in kept if "/rankrun/inrank/" not in frame[0]),
        site=_sites(frames, USER) or _sites(frames, LIBRARY),
        may_catch=bool(sample.get("waits")) and _may_catch(waiting_frames, sources),
    )
    return _with_calls(snapshot, process, process.call_reader, ranges) if process.call_reader else snapshot


def _condition_of(process: WatchedProcess) -> Condition:
    if process.ended:
        return "ended"
    state = state_of(process.pid)
    if state == TRACED or process.sample.get("debugging"):
        return "debugging"
    if process.call_reader and process.call_reader.exiting:
        return "exiting"
    if state == STOPPED:
        return "stopped"
    return "silent" if process.is_silent else "running"


def _may_catch(frames: list[list[Any]], sources: SourceCache) -> bool:
    """Whether the script may catch an error at these frames. Without source, as with `python -c`, it may."""
    sites = [(file, line) for file, line, _ in frames if kind_of(file) in (USER, LIBRARY)]
    return not sites or any(sources.may_catch(*site) for site in sites)


def _sites(frames: list[list[Any]], kind: int) -> tuple[str, ...]:
    return tuple(f"{file}:{line}" for file, line, _ in frames if kind_of(file) == kind)[:CONTEXT_CALLS]


def _with_calls(
    snapshot: ProcessSnapshot, process: WatchedProcess, reader: CallReader, ranges: Mapping[str, CompareRange]
) -> ProcessSnapshot:
    """Adds a process's recorded calls and its waits to its snapshot."""
    indexes: dict[Call, int] = {}

    def index(call: Call) -> int:
        return indexes.setdefault(call, len(indexes))

    def entry(sequence: CallSequence, position: int, call: Call, at: float) -> CallRecord:
        return CallRecord(sequence.key, position, index(call), at)

    histories = {}
    for each in reader.sequences.values():
        settled = ranges[each.key].agreed if each.key in ranges else 0
        first = max(each.first, (settled if each.is_compared else each.count) - CONTEXT_CALLS + 1)
        calls = each.calls[first - each.first :][:_MAX_CALLS]
        histories[each.key] = CallHistory(each.count, first, tuple(index(call) for call, _ in calls))
    recent, waits = [entry(*each) for each in reader.recent], []
    for wait in process.sample.get("waits", ()) if snapshot.condition == "running" else ():
        sequence = reader.sequences.get(wait["group"])
        # The ring buffer was read after the sample was taken. If it has moved on, the wait is over.
        if sequence is None or (wait["entering"] and wait["last"] != sequence.count + 1):
            continue
        since = process.since(wait)
        if wait["entering"]:
            recent.append(entry(sequence, wait["last"], reader.call_from(wait["entering"]), since))
            history = histories[sequence.key]
            if history.first + len(history.calls) == wait["last"]:
                history = replace(history, calls=(*history.calls, recent[-1].call))
            histories[sequence.key] = replace(history, count=wait["last"])
        waits.append(
            Wait(
                sequence.key, wait["first"], wait["last"], wait["hold"], wait["known"], since, wait["queued"]
            )
        )
    gated = tuple(entry(*each) for each in reader.gated.values())
    return replace(
        snapshot,
        claims=tuple(reader.claims.values()),
        calls=tuple(indexes),
        histories=histories,
        recent=tuple(recent),
        gated=gated,
        waits=tuple(waits),
        caught=tuple(reader.caught.values()),
        handling=reader.handling,
    )
