"""Finds the divergence point, where ranks took different paths through the source, and who is at fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rankrun.core.snapshots import CaughtException, SourceGuard
from rankrun.core.tracebacks import secondary_error
from rankrun.diagnose.activity import RankBucket, short_site
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun_preflight.ranksets import name_ranks

# How likely each kind of statement is to be the divergence point.
_WEIGHTS = {"handler": 4, "if": 3, "exit": 2, "loop": 1}
_EVIDENCE_BONUS = 10
_MAX_CAUGHT = 3
_FIXES = {
    "if": "run this block on every rank, and make only its side effects conditional (rankrun.flags.gated).",
    "by data": "make all ranks take the same branch: all_reduce or broadcast the value before you test it.",
    "exit": "make all ranks leave at the same point: all_reduce or broadcast the condition first.",
    "loop": "give every rank the same number of steps: pad or drop the last batches.",
    "handler": "let the error end the job, or use an all_reduce so that all ranks agree to skip the step.",
}


@dataclass(frozen=True)
class Divergence:
    """A statement that guards the line of `bucket`.

    `alternative` is a handler that may be the cause instead.
    """

    guard: SourceGuard
    bucket: RankBucket
    alternative: SourceGuard | None = None

    @property
    def fix(self) -> str:
        by_data = self.guard.kind == "if" and not self.guard.rank_test
        return _FIXES["by data" if by_data else self.guard.kind]

    def lines(self) -> list[str]:
        guard = self.guard
        how = (
            "The ranks diverged"
            if guard.rank_test and not self.alternative
            else "The ranks may have diverged"
        )
        lines = [f"{how} at {short_site(guard.site)}  {guard.text}", *_explain_guard(guard)]
        if other := self.alternative:
            lines.append(f"They may instead have diverged at {short_site(other.site)}  {other.text}")
            lines += _explain_guard(other)
        return lines


def find_divergence(wait_graph: WaitGraph, one: RankBucket, other: RankBucket) -> Divergence | None:
    """Returns the likeliest statement that guards the line of one bucket but not that of the other."""
    if tuple(map(short_site, one.site)) == tuple(map(short_site, other.site)):
        return None
    ones, others = list(_guards(wait_graph, one)), list(_guards(wait_graph, other))
    shared = set(map(_identity, ones)) & set(map(_identity, others))
    candidates = [
        Divergence(guard, bucket)
        for bucket, guards in ((one, ones), (other, others))
        for guard in guards
        if _identity(guard) not in shared
    ]
    has_caught = bool(swallowed_exceptions(one, [other]) or swallowed_exceptions(other, [one]))
    ranked = sorted(candidates, key=lambda each: -_weight(each.guard, candidates, has_caught))
    if not ranked:
        return None
    # Without a record of what was caught, only a test for a specific rank rules a handler out.
    handlers = (each.guard for each in ranked[1:] if each.guard.kind == "handler")
    is_clear = ranked[0].guard.kind == "handler" or ranked[0].guard.selected_rank is not None
    return replace(ranked[0], alternative=None if is_clear else next(handlers, None))


def buckets_at_fault(wait_graph: WaitGraph, sides: Sequence[Sequence[RankBucket]]) -> list[RankBucket]:
    """Returns the buckets at fault, given sides that each hold the buckets which agree with each other.

    All but the largest side are at fault. Between two equal sides, the source code decides. If nothing
    decides, all buckets are returned.
    """
    sizes = [sum(len(bucket.ranks) for bucket in side) for side in sides]
    everyone = [bucket for side in sides for bucket in side]
    if len(sides) > 1 and sizes.count(max(sizes)) == 1:
        majority = set(sides[sizes.index(max(sizes))])
        return [bucket for bucket in everyone if bucket not in majority]
    if len(sides) == 2 and (side := _break_tie(wait_graph, sides[0], sides[1])):
        return list(side)
    return everyone


def _break_tie(
    wait_graph: WaitGraph, one: Sequence[RankBucket], other: Sequence[RankBucket]
) -> Sequence[RankBucket] | None:
    """Picks the side that swallowed an exception, that the condition singles out, or that took the branch."""
    one_caught = any(swallowed_exceptions(bucket, other) for bucket in one)
    other_caught = any(swallowed_exceptions(bucket, one) for bucket in other)
    if one_caught != other_caught:
        return one if one_caught else other
    divergence = find_divergence(wait_graph, one[0], other[0])
    if divergence is None:
        return None
    guard = divergence.guard
    for side in (one, other):
        if any(_is_selected(guard, bucket) for bucket in side):
            return side
    guarded, unguarded = (one, other) if divergence.bucket in one else (other, one)
    if any(each.site == guard.site for each in _guards(wait_graph, unguarded[0])):
        return None  # each side is in one branch of the same statement
    return guarded if guard.kind in ("if", "loop") else unguarded


def swallowed_exceptions(bucket: RankBucket, others: Sequence[RankBucket]) -> list[CaughtException]:
    """Returns the exceptions that a bucket has caught more often than any of the other buckets."""
    usual: dict[str, int] = {}
    for caught in (c for other in others for process in other.processes for c in process.snapshot.caught):
        usual[short_site(caught.site)] = max(usual.get(short_site(caught.site), 0), caught.count)
    own = {caught.site: caught for process in bucket.processes for caught in process.snapshot.caught}
    own = {site: caught for site, caught in own.items() if not secondary_error(caught.summary)}
    unusual = [caught for caught in own.values() if caught.count > usual.get(short_site(caught.site), 0)]
    return unusual[-_MAX_CAUGHT:]


def handled_exception(bucket: RankBucket) -> CaughtException | None:
    """Returns the exception that a bucket was handling at its last call, or when it left the world."""
    snapshots = [process.snapshot for process in bucket.processes]
    calls = [snapshot.calls[entry.call] for snapshot in snapshots for entry in snapshot.recent[-1:]]
    # An error raised by the call itself is an effect of the divergence, not its cause.
    lines = {site for call in calls for site in call.site[:1]}
    at_the_end = (
        snapshot.handling
        for snapshot in snapshots
        if snapshot.handling and snapshot.handling.site not in lines
    )
    found = filter(None, (*at_the_end, *(call.handling for call in calls)))
    return next((caught for caught in found if not secondary_error(caught.summary)), None)


def exception_lines(at_fault: Sequence[RankBucket], others: Sequence[RankBucket]) -> list[str]:
    """Returns a line for each exception that the ranks at fault were handling or had swallowed."""
    lines = []
    for bucket in at_fault[:_MAX_CAUGHT]:
        who, handled = name_ranks(bucket.ranks), handled_exception(bucket)
        if handled:
            lines.append(f"{who} got there while handling {_exception(handled)}")
        for caught in swallowed_exceptions(bucket, others):
            if not handled or caught.summary != handled.summary:
                lines.append(f"{who} swallowed {_exception(caught)}")
    return lines


def _is_selected(guard: SourceGuard, bucket: RankBucket) -> bool:
    return guard.selected_rank in ([p.index for p in bucket.processes] if guard.by_index else bucket.ranks)


def _exception(caught: CaughtException) -> str:
    return f"{caught.summary} (raised at {short_site(caught.site)})" if caught.site else caught.summary


def _guards(wait_graph: WaitGraph, bucket: RankBucket) -> Iterator[SourceGuard]:
    for site in bucket.site:
        if excerpt := wait_graph.excerpts.get(site):
            yield from excerpt.guards


def _identity(guard: SourceGuard) -> tuple[str, str, bool]:
    return guard.kind, short_site(guard.site), guard.branch


def _weight(guard: SourceGuard, among: Sequence[Divergence], has_caught: bool) -> int:
    if guard.kind == "handler":
        # A `raise` under a handler does not leave the code by itself, so the handler is what counts.
        rank_exits = (each for each in among if each.guard.kind == "exit" and each.guard.rank_test)
        has_evidence = has_caught or (bool(guard.raises) and any(rank_exits))
    else:
        has_evidence = bool(guard.rank_test)
    return _WEIGHTS[guard.kind] + (_EVIDENCE_BONUS if has_evidence else 0)


def _explain_guard(guard: SourceGuard) -> list[str]:
    if guard.kind == "handler":
        site, _, text = guard.raises.partition(": ")
        return [
            "That handler swallows errors"
            + (f", such as the one at {short_site(site)}  {text}" if site else ".")
        ]
    is_elsewhere = guard.rank_test not in ("", guard.site)
    return (
        [f"That statement depends on the rank, which is read at {short_site(guard.rank_test)}."]
        if is_elsewhere
        else []
    )
