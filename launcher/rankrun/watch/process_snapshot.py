"""Builds the snapshot of one process from its latest sample and its recorded calls."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rankrun.core.snapshots import (
    Call,
    CallHistory,
    CallRecord,
    Condition,
    ProcessSnapshot,
    Wait,
)
from rankrun.inrank.call_sites import LIBRARY, USER, kind_of
from rankrun.protocol.watch_messages import (
    CompareRange,
    Poll,
)
from rankrun.watch.process import (
    STOPPED,
    TRACED,
    WatchedProcess,
    format_stack,
    state_of,
)
from rankrun.watch.reader import CONTEXT_CALLS, CallReader, CallSequence
from rankrun.watch.source import SourceCache

_MAX_CALLS = 8192


def snapshot_of(
    process: WatchedProcess,
    rank: int,
    is_main: bool,
    poll: Poll,
    sources: SourceCache,
) -> ProcessSnapshot:
    """Converts what is known about a process to the form that the coordinator receives."""
    sample, condition = process.sample, _condition_of(process)
    if condition == "exiting" and poll.scope == "interrupted" and not process.was_exiting:
        condition = "running"
    frames = [] if condition in ("exiting", "ended") else process.stack
    waiting_frames = [*frames, *sample.get("awaited_stack", ())]
    snapshot = ProcessSnapshot(
        rank,
        process.pid,
        condition,
        is_main,
        is_only_caller=sample.get("alone", False),
        awaits_child=sample.get("awaits_child", False),
        stack=format_stack(frames),
        site=sites_of(frames, USER) or sites_of(frames, LIBRARY),
        may_catch=bool(sample.get("waits")) and _may_catch(waiting_frames, sources),
    )
    return (
        _with_calls(snapshot, process, process.call_reader, poll.ranges) if process.call_reader else snapshot
    )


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


def sites_of(frames: list[list[Any]], kind: int) -> tuple[str, ...]:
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
