"""Finds where the rehearsed ranks' collectives part, and has the watch's own logic explain it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rankrun.core.snapshots import Claim, Entry, Excerpt, Group, NodeSnapshot, ProcessSnapshot, Track, Wait
from rankrun.diagnose.mismatch import are_alike
from rankrun.diagnose.proofs import prove
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.rehearsal.trace import Cut, Trace
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import format_ranks, parse_ranks

_WORLD = "rehearsal"


@dataclass(frozen=True)
class Divergence:
    """The first position in a group at which its rehearsed members do not all make the same call."""

    group: str
    position: int
    members: tuple[Trace, ...]

    def moment_in(self, trace: Trace) -> int:
        calls = trace.calls.get(self.group, ())
        return calls[self.position - 1].at if len(calls) >= self.position else trace.events + 1


def first_parting(traces: Sequence[Trace]) -> Divergence | None:
    groups = {name: members for each in traces for name, members in each.members.items()}
    partings = []
    for name, members in groups.items():
        ranks = parse_ranks(members)
        if parting := _parting_in(name, tuple(each for each in traces if each.rank in ranks)):
            partings.append(parting)
    return min(partings, key=lambda parting: min(map(parting.moment_in, parting.members)), default=None)


def doubt_about(parting: Divergence, excerpt: Callable[[str], Excerpt]) -> str:
    """Why the real ranks might not part there, or might recover."""
    waiting = [each for each in parting.members if parting.moment_in(each) <= each.events]
    if len(waiting) < len(parting.members) and parting.group in waiting[0].brief_groups:
        sites = waiting[0].calls[parting.group][parting.position - 1].call.site
        for guard in (guard for site in sites for guard in excerpt(site).guards if guard.kind == "handler"):
            return f"the call would time out within a minute, into the handler at {guard.site}"
    doubts = []
    for each in parting.members:
        earlier = [(at, f"it comes after an imaginary value was used at {site}")
                   for kind in ("branch", "read") for site, at in each.of(kind).items()]  # fmt: skip
        earlier += [(at, text) for kind in ("unlike", "caught") for text, at in each.of(kind).items()]
        earlier += [
            (cut.at, f"the loop at {cut.site} was not cut short alike on all ranks")
            for cut in _deeper_cuts(each, parting.members)
        ]
        doubts += [doubt for doubt in earlier if doubt[0] < parting.moment_in(each)]
    return min(doubts)[1] if doubts else ""


def uneven_loop(traces: Sequence[Trace]) -> str:
    """One with collectives whose difference in length the cut has hidden."""
    for each in traces:
        for cut in (cut for cut in _deeper_cuts(each, traces) if cut.of):
            lengths = {
                twin.of: other.rank for other in traces for twin in other.cuts if twin.name == cut.name
            }
            for length in lengths.keys() - {None, cut.of}:
                turns = f"{cut.of} turns on rank {each.rank} and {length} on rank {lengths[length]}"
                return f"the loop at {cut.site} has {turns}, and was cut before that could show"
    return ""


def explain(
    parting: Divergence, hosts: Mapping[int, str], excerpt: Callable[[str], Excerpt]
) -> Finding | None:
    """The ranks are put as they would stand there in a real run."""
    views = tuple(_view(parting, each) for each in parting.members)
    is_a_transfer = any(call.family == "transfer" for view in views for call in view.calls)
    members = format_ranks(each.rank for each in parting.members)
    group = Group(_WORLD, members, "channel" if is_a_transfer else "host")
    excerpts = {site: excerpt(site) for view in views for site in view.site}
    ended = tuple(view.rank for view in views if view.condition == "ended")
    node_snapshot = NodeSnapshot("", views, {parting.group: group}, excerpts, ended)
    wait_graph = WaitGraph([(node_snapshot, 0.0)], {each.rank: hosts[each.rank] for each in parting.members})
    proof = prove(wait_graph, {})
    return replace(proof.finding, hosts=()) if proof else None


def _deeper_cuts(trace: Trace, others: Sequence[Trace]) -> Iterator[Cut]:
    """Its cuts of loops with collectives that may have skipped more turns than another rank's did."""
    skipped = [{cut.name: cut.skipped for cut in other.cuts} for other in others]
    for cut in (cut for cut in trace.cuts if cut.shared):
        theirs = {by_name.get(cut.name, -1) for by_name in skipped} - {cut.skipped}  # -1: it was not cut
        if any(each is None or cut.skipped is None or each < cut.skipped for each in theirs):
            yield cut


def _parting_in(group: str, members: tuple[Trace, ...]) -> Divergence | None:
    if len(members) < 2:
        return None
    sequences = [each.calls.get(group, []) for each in members]
    for index in range(max(map(len, sequences))):
        calls = [sequence[index].call for sequence in sequences if index < len(sequence)]
        absent = [each for each, sequence in zip(members, sequences, strict=True) if index >= len(sequence)]
        # A rank that ended early might have made the call; one that finished never will.
        if not are_alike(calls) or any(each.finished for each in absent):
            kept = tuple(each for each in members if each.finished or each not in absent)
            return Divergence(group, index + 1, kept)
    return None


def _view(parting: Divergence, trace: Trace) -> ProcessSnapshot:
    group, position = parting.group, parting.position
    claims = (Claim(_WORLD, len(parting.members), trace.rank, closed=True, state="joined"),)
    calls = trace.calls.get(group, [])
    if len(calls) < position:
        return ProcessSnapshot(
            trace.rank, 0, "ended", claims=claims, tracks={group: Track(len(calls), position, ())}
        )
    call = calls[position - 1].call
    return ProcessSnapshot(
        trace.rank,
        0,
        claims=claims,
        calls=(call,),
        tracks={group: Track(position, position, (0,))},
        recent=(Entry(group, position, 0, 0.0),),
        waits=(Wait(group, position, position, "certain", True, 0.0),),
        site=call.site,
    )
