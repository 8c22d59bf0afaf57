"""Finds the first point at which the ranks' collectives diverge, and explains it as the watch would."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rankrun.core.snapshots import (
    CallHistory,
    CallRecord,
    Group,
    NodeSnapshot,
    ProcessSnapshot,
    RankClaim,
    SourceExcerpt,
    Wait,
)
from rankrun.diagnose.mismatch import are_alike
from rankrun.diagnose.proofs import prove
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.rehearsal.trace import LoopCut, Trace
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import format_ranks, parse_ranks

_WORLD = "rehearsal"


@dataclass(frozen=True)
class Divergence:
    """The first position in a process group at which the sampled members do not all make the same call."""

    group: str
    position: int
    members: tuple[Trace, ...]

    def event_number_in(self, trace: Trace) -> int:
        """When a rank reaches this position. If it never does, the number is past its last event."""
        calls = trace.calls.get(self.group, ())
        return calls[self.position - 1].event_number if len(calls) >= self.position else trace.events + 1


def first_divergence(traces: Sequence[Trace]) -> Divergence | None:
    """The earliest divergence in any process group."""
    groups = {name: members for each in traces for name, members in each.members.items()}
    divergences = []
    for name, members in groups.items():
        ranks = parse_ranks(members)
        if divergence := _divergence_in(name, tuple(each for each in traces if each.rank in ranks)):
            divergences.append(divergence)
    return min(
        divergences,
        key=lambda divergence: min(map(divergence.event_number_in, divergence.members)),
        default=None,
    )


def caveat_for(divergence: Divergence, excerpt: Callable[[str], SourceExcerpt]) -> str:
    """Why the real job might not diverge here, or might recover. Empty if the divergence is certain."""
    if handler := _timeout_handler(divergence, excerpt):
        return f"the call would time out within a minute, and the handler at {handler} would catch that"
    caveats = [
        (event_number, text)
        for trace in divergence.members
        for event_number, text in _differences_from_real_run(trace, divergence.members)
        if event_number < divergence.event_number_in(trace)
    ]
    return min(caveats)[1] if caveats else ""


def uneven_loop(traces: Sequence[Trace]) -> str:
    """Describes a loop with collectives whose length differs between ranks, if cutting it short hid that."""
    for trace in traces:
        for cut in _unequal_cuts(trace, traces):
            if not cut.length:
                continue
            rank_by_length = {
                same.length: other.rank for other in traces for same in other.cuts if same.name == cut.name
            }
            for length in rank_by_length.keys() - {None, cut.length}:
                return (
                    f"the loop at {cut.site} has {cut.length} iterations on rank {trace.rank} and {length} "
                    f"on rank {rank_by_length[length]}, but was cut short before the ranks could diverge"
                )
    return ""


def explain(
    divergence: Divergence, hosts: Mapping[int, str], excerpt: Callable[[str], SourceExcerpt]
) -> Finding | None:
    """The watch's finding for the snapshots that a real job would have when stuck at this divergence."""
    snapshots = tuple(_snapshot_at(divergence, each) for each in divergence.members)
    is_a_transfer = any(call.family == "transfer" for snapshot in snapshots for call in snapshot.calls)
    members = format_ranks(each.rank for each in divergence.members)
    group = Group(_WORLD, members, "channel" if is_a_transfer else "host")
    excerpts = {site: excerpt(site) for snapshot in snapshots for site in snapshot.site}
    ended = tuple(snapshot.rank for snapshot in snapshots if snapshot.condition == "ended")
    node_snapshot = NodeSnapshot("", snapshots, {divergence.group: group}, excerpts, ended)
    wait_graph = WaitGraph(
        [(node_snapshot, 0.0)], {each.rank: hosts[each.rank] for each in divergence.members}
    )
    proof = prove(wait_graph, {})
    return replace(proof.finding, hosts=()) if proof else None


def _timeout_handler(divergence: Divergence, excerpt: Callable[[str], SourceExcerpt]) -> str:
    """The site of the `except` block that would catch the call's timeout, if the timeout is a short one."""
    waiting = [each for each in divergence.members if divergence.event_number_in(each) <= each.events]
    if len(waiting) == len(divergence.members) or divergence.group not in waiting[0].short_timeout_groups:
        return ""
    for site in waiting[0].calls[divergence.group][divergence.position - 1].call.site:
        for guard in excerpt(site).guards:
            if guard.kind == "handler":
                return guard.site
    return ""


def _differences_from_real_run(trace: Trace, members: Sequence[Trace]) -> Iterator[tuple[int, str]]:
    """The events after which a rank may have behaved unlike a real one: the number and a description."""
    for kind in ("branch", "read"):
        for site, event_number in trace.messages_of(kind).items():
            yield event_number, f"it comes after a simulated value was used at {site}"
    for kind in ("differs", "caught"):
        for text, event_number in trace.messages_of(kind).items():
            yield event_number, text
    for cut in _unequal_cuts(trace, members):
        yield cut.event_number, f"the loop at {cut.site} was cut short differently on different ranks"


def _unequal_cuts(trace: Trace, others: Sequence[Trace]) -> Iterator[LoopCut]:
    """This rank's loops with collectives that may have skipped more iterations than on another rank."""
    skipped = [{cut.name: cut.skipped for cut in other.cuts} for other in others]
    for cut in (cut for cut in trace.cuts if cut.has_collectives):
        theirs = {by_name.get(cut.name, -1) for by_name in skipped} - {cut.skipped}  # -1: it was not cut
        if any(each is None or cut.skipped is None or each < cut.skipped for each in theirs):
            yield cut


def _divergence_in(group: str, members: tuple[Trace, ...]) -> Divergence | None:
    if len(members) < 2:
        return None
    sequences = [each.calls.get(group, []) for each in members]
    for index in range(max(map(len, sequences))):
        calls = [sequence[index].call for sequence in sequences if index < len(sequence)]
        absent = [each for each, sequence in zip(members, sequences, strict=True) if index >= len(sequence)]
        # A rank that ended early might still have made the call, but one that finished never will.
        if not are_alike(calls) or any(each.finished for each in absent):
            kept = tuple(each for each in members if each.finished or each not in absent)
            return Divergence(group, index + 1, kept)
    return None


def _snapshot_at(divergence: Divergence, trace: Trace) -> ProcessSnapshot:
    group, position = divergence.group, divergence.position
    claims = (RankClaim(_WORLD, len(divergence.members), trace.rank, closed=True, state="joined"),)
    calls = trace.calls.get(group, [])
    if len(calls) < position:
        return ProcessSnapshot(
            trace.rank, 0, "ended", claims=claims, histories={group: CallHistory(len(calls), position, ())}
        )
    call = calls[position - 1].call
    return ProcessSnapshot(
        trace.rank,
        0,
        claims=claims,
        calls=(call,),
        histories={group: CallHistory(position, position, (0,))},
        recent=(CallRecord(group, position, 0, 0.0),),
        waits=(Wait(group, position, position, "certain", True, 0.0),),
        site=call.site,
    )
