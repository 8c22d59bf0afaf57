"""An agent's part in the watch: reads its ranks' ledgers, and answers the coordinator's polls."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rankrun.core.snapshots import Call, Condition, Entry, NodeSnapshot, ProcessSnapshot, Track, Wait
from rankrun.inrank.call_sites import LIBRARY, OWN, kind_of
from rankrun.protocol.connection import MAX_MESSAGE_BYTES, Connection, encode
from rankrun.protocol.watch_messages import BUSY_DEVICE_SECONDS, Gap, Poll, PollReply, Span, Standing, pack
from rankrun.watch import process
from rankrun.watch.process import STOPPED, TRACED, WatchedProcess, state_of
from rankrun.watch.reader import CONTEXT, CallReader, CallSequence, Census
from rankrun.watch.source import Sources
from rankrun_preflight.guard import Guard
from rankrun_preflight.ranksets import Node

# Puts what is known of a process into the form that the coordinator gets.

_MAX_FRAMES = 60
_MAX_CALLS = 8192


def view_of(
    subject: WatchedProcess, rank: int, is_top: bool, spans: Mapping[str, Span], sources: Sources
) -> ProcessSnapshot:
    pose, condition = subject.pose, _condition(subject)
    frames = [] if condition in ("exiting", "ended") else subject.stack
    kept = [frame for depth, frame in enumerate(frames) if depth < _MAX_FRAMES or kind_of(frame[0]) == OWN]
    view = ProcessSnapshot(
        rank,
        subject.pid,
        condition,
        is_top,
        alone=pose.get("alone", False),
        awaits_child=pose.get("awaits_child", False),
        stack=tuple("{}:{}:{}".format(*frame) for frame in kept if "/rankrun/inrank/" not in frame[0]),
        site=_lines(frames, OWN) or _lines(frames, LIBRARY),
        may_catch=bool(pose.get("waits")) and _may_catch([*frames, *pose.get("awaited_stack", ())], sources),
    )
    return _with_ledger(view, subject, subject.book, spans) if subject.book else view


def _condition(subject: WatchedProcess) -> Condition:
    if subject.ended:
        return "ended"
    state = state_of(subject.pid)
    if state == TRACED or subject.pose.get("debugging"):
        return "debugging"
    if subject.book and subject.book.exiting:
        return "exiting"
    return "stopped" if state == STOPPED else "silent" if subject.is_silent else "running"


def _may_catch(frames: list[list[Any]], sources: Sources) -> bool:
    """Where there is no source to read, as with `python -c`, it may."""
    sites = [(file, line) for file, line, _ in frames if kind_of(file) in (OWN, LIBRARY)]
    return not sites or any(sources.may_catch(*site) for site in sites)


def _lines(frames: list[list[Any]], kind: int) -> tuple[str, ...]:
    return tuple(f"{file}:{line}" for file, line, _ in frames if kind_of(file) == kind)[:CONTEXT]


def _with_ledger(
    view: ProcessSnapshot, subject: WatchedProcess, book: CallReader, spans: Mapping[str, Span]
) -> ProcessSnapshot:
    indexes: dict[Call, int] = {}

    def index(call: Call) -> int:
        return indexes.setdefault(call, len(indexes))

    def entry(sequence: CallSequence, position: int, call: Call, at: float) -> Entry:
        return Entry(sequence.key, position, index(call), at)

    tracks = {}
    for each in book.sequences.values():
        settled = spans[each.key].agreed if each.key in spans else 0
        first = max(each.first, (settled if each.is_compared else each.count) - CONTEXT + 1)
        calls = each.calls[first - each.first :][:_MAX_CALLS]
        tracks[each.key] = Track(each.count, first, tuple(index(call) for call, _ in calls))
    recent, waits = [entry(*each) for each in book.recent], []
    for wait in subject.pose.get("waits", ()) if view.condition == "running" else ():
        sequence = book.sequences.get(wait["group"])
        # The ledger was read after the pose was taken. If it has moved on, the wait is over.
        if sequence is None or (wait["entering"] and wait["last"] != sequence.count + 1):
            continue
        since = subject.since(wait)
        if wait["entering"]:
            recent.append(entry(sequence, wait["last"], book.call_from(wait["entering"]), since))
            track = tracks[sequence.key]
            if track.first + len(track.calls) == wait["last"]:
                track = replace(track, calls=(*track.calls, recent[-1].call))
            tracks[sequence.key] = replace(track, count=wait["last"])
        first, last, hold, known, queued = (wait[key] for key in ("first", "last", "hold", "known", "queued"))
        waits.append(Wait(sequence.key, first, last, hold, known, since, queued))
    gated = tuple(entry(*each) for each in book.gated.values())
    return replace(
        view,
        claims=tuple(book.claims.values()),
        calls=tuple(indexes),
        tracks=tracks,
        recent=tuple(recent),
        gated=gated,
        waits=tuple(waits),
        caught=tuple(book.caught.values()),
        handling=book.handling,
    )


_ANSWER_SECONDS = 0.3
# A wait that is seen in two polls running is worth a close look.
_ALARM_SECONDS = 0.2
_ENDED_KEPT_PER_RANK = 8
_MAX_GAPS = 8
_HALTED = (process.STOPPED, process.TRACED)


class Collector:
    """`tops` gives the process id of each rank that still runs."""

    def __init__(
        self, node: Node, census: Census, tops: Callable[[], dict[int, int]], scrub: Callable[[str], str]
    ) -> None:
        self._node, self._census, self._tops, self._scrub = node, census, tops, scrub
        self._sources = Sources(scrub)
        self._subjects: list[WatchedProcess] = []
        self._node_snapshot: NodeSnapshot | None = None
        self._gated = 0
        self._poll: Poll | None = None
        self._answering: asyncio.Task[None] | None = None
        self._gaps: dict[tuple[str, str], set[int]] = {}

    def subject(self, local_rank: int, pid: int) -> WatchedProcess:
        for subject in self._subjects:
            if subject.pid == pid and not subject.ended:
                return subject
        self._subjects.append(
            WatchedProcess(local_rank, pid, lambda file: CallReader(file, self._census, self._scrub))
        )
        return self._subjects[-1]

    def note_gap(self, text: str, local_rank: int | None = None, code: str = "watch-limited") -> None:
        """In one rank, or in all."""
        ranks = self._node.ranks if local_rank is None else [self._node.first_rank + local_rank]
        if (code, text) in self._gaps or len(self._gaps) < _MAX_GAPS:
            self._gaps.setdefault((code, text), set()).update(ranks)

    def take(self, poll: Poll, link: Connection) -> None:
        """Of the polls that come while one is being answered, only the last is."""
        self._poll = poll
        if self._answering is None or self._answering.done():
            self._answering = asyncio.create_task(self._answer_all(link))

    def close(self) -> None:
        for subject in self._subjects:
            subject.end()

    async def _answer_all(self, link: Connection) -> None:
        while poll := self._poll:
            self._poll = None
            with Guard("the watch's poll") as guard:
                poll_reply = await self._answer(poll)
            if guard.fault:
                # Ranks of which nothing is seen might do anything, so no proof can rest on them.
                self.note_gap(f"collectives are not watched, since {guard.note}")
                self._node_snapshot = NodeSnapshot(self._node.host)
                poll_reply = PollReply(poll.round, time.monotonic(), {}, False, pack(self._node_snapshot))
            with Guard("timing the waits"):
                poll_reply = replace(poll_reply, waited=self._longest_wait())
            link.send(replace(poll_reply, gaps=tuple(Gap(*gap, tuple(r)) for gap, r in self._gaps.items())))

    async def _answer(self, poll: Poll) -> PollReply:
        subjects = await self._catch_up(poll.close)
        standings = self._standings(subjects, poll.spans)
        node_snapshot = (
            await asyncio.to_thread(self._look, subjects, self._tops(), poll) if poll.close else None
        )
        changed = pack(node_snapshot) if node_snapshot and node_snapshot != self._node_snapshot else None
        self._node_snapshot = node_snapshot or self._node_snapshot
        poll_reply = PollReply(poll.round, time.monotonic(), standings, self._alarm(subjects), changed)
        if changed and len(encode(poll_reply)) > MAX_MESSAGE_BYTES:
            raise ValueError("the ledgers are too large to send")
        return poll_reply

    def _longest_wait(self) -> float:
        now, longest = time.monotonic(), 0.0
        for subject in self._subjects:
            sequences = subject.book.sequences if subject.book else {}
            for wait in subject.pose.get("waits", ()):
                if wait["known"] and wait["hold"] != "none" and (sequence := sequences.get(wait["group"])):
                    excused = BUSY_DEVICE_SECONDS if sequence.group.runs_ahead else 0
                    longest = max(longest, now - subject.since(wait) - excused)
        return longest

    async def _catch_up(self, close: bool) -> list[WatchedProcess]:
        asked = [subject for subject in self._subjects if subject.ask(close)]
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_all_answered(asked), _ANSWER_SECONDS)
        if close:
            silent = (s for s in self._subjects if s.is_silent and not (s.book and s.book.exiting))
            running = (s for s in silent if process.state_of(s.pid) not in _HALTED)
            await asyncio.gather(*(subject.take_stack_by_force() for subject in running))
        # In the order of their start, which is that of their claims to a rank.
        for subject in self._subjects:
            if subject.is_deaf and process.state_of(subject.pid) in (process.DEAD, process.ZOMBIE):
                subject.end()
            elif subject.book:
                subject.book.read()
            if subject.book and subject.book.fault:
                self.note_gap(f"collectives are not watched, since {subject.book.fault}", subject.local_rank)
        ended = [subject for subject in self._subjects if subject.ended and subject.book]
        kept = ended[-_ENDED_KEPT_PER_RANK * self._node.nproc :]
        self._subjects = [subject for subject in self._subjects if not subject.ended or subject in kept]
        return list(self._subjects)

    def _standings(self, subjects: list[WatchedProcess], spans: Mapping[str, Span]) -> dict[str, Standing]:
        by_group: dict[str, list[tuple[int, CallSequence]]] = {}
        for subject in subjects:
            for sequence in subject.book.sequences.values() if subject.book else ():
                if sequence.is_compared:
                    by_group.setdefault(sequence.key, []).append((self._rank(subject), sequence))
        return {key: _standing(members, spans.get(key, Span(0, 0))) for key, members in by_group.items()}

    def _alarm(self, subjects: list[WatchedProcess]) -> bool:
        gated, self._gated = self._gated, sum(len(s.book.gated) for s in subjects if s.book)
        overdue = time.monotonic() - _ALARM_SECONDS
        waits = ((s, wait) for s in subjects for wait in s.pose.get("waits", ()) if wait["hold"] != "none")
        return self._gated > gated or any(subject.since(wait) < overdue for subject, wait in waits)

    def _look(self, subjects: list[WatchedProcess], tops: dict[int, int], poll: Poll) -> NodeSnapshot:
        """In a thread, since the source may be on storage that is slow."""
        views = [
            view_of(s, self._rank(s), tops.get(self._rank(s)) == s.pid, poll.spans, self._sources)
            for s in subjects
        ]
        sites = {site for view in views for call in view.calls for site in call.site}
        sites |= {site for view in views for site in view.site}
        sequences = (each for s in subjects if s.book for each in s.book.sequences.values())
        groups = {sequence.key: sequence.group for sequence in sequences}
        node_snapshot = NodeSnapshot(
            self._node.host,
            tuple(views),
            groups,
            {site: self._sources.excerpt(site) for site in sorted(sites) if kind_of(site) == OWN},
            ended=tuple(rank for rank in self._node.ranks if rank not in tops),
            unseen=tuple(tops),
        )
        # Only a world that is still forming can be joined, which spares most walks through the processes.
        if all(_has_formed(view) for view in views if view.condition != "ended") and views:
            return node_snapshot
        strangers = process.ranks_with_strangers(tops, {s.pid for s in subjects if not s.ended})
        return replace(node_snapshot, unseen=tuple(sorted(strangers)))

    def _rank(self, subject: WatchedProcess) -> int:
        return self._node.first_rank + subject.local_rank


async def _all_answered(subjects: list[WatchedProcess]) -> None:
    for subject in subjects:
        await subject.answered.wait()


def _standing(members: list[tuple[int, CallSequence]], span: Span) -> Standing:
    for _, sequence in members:
        sequence.forget_before(span.agreed - CONTEXT)
    standing = Standing(members[0][1].size, len(members), min(sequence.count for _, sequence in members))
    digests = {sequence.digest(span.agreed, span.reached) for _, sequence in members}
    if span.reached <= span.agreed or None in digests:
        return standing
    arrivals = sorted((s.times[span.agreed + 1 - s.first], rank) for rank, s in members)
    return replace(
        standing,
        digests=tuple(sorted(digest or 0 for digest in digests)),
        earliest_at=arrivals[0][0],
        latest_at=arrivals[-1][0],
        latest=arrivals[-1][1],
    )


def _has_formed(view: ProcessSnapshot) -> bool:
    """With NCCL, a world may lack members until its first collective."""
    is_in = any(claim.state == "joined" for claim in view.claims)
    return (
        is_in
        and all(claim.state != "joining" for claim in view.claims)
        and all(w.first != 1 for w in view.waits)
    )
