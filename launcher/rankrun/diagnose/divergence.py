"""Finds the statement at which two sides went different ways, and which of them is the odd one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rankrun.core.snapshots import Caught, Guard
from rankrun.core.tracebacks import echo_line
from rankrun.diagnose.activity import Side, short
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun_preflight.ranksets import name_ranks

_WEIGHTS = {"handler": 4, "if": 3, "exit": 2, "loop": 1}
_TESTS_RANK = 10
_MAX_CAUGHT = 3
_FIXES = {
    "if": "let every rank run the block, and gate only its side effects (rankrun.flags.gated).",
    "by data": "let all ranks decide alike: reduce or broadcast the value before you branch on it.",
    "exit": "let all ranks jump there together: reduce or broadcast the condition first.",
    "loop": "give every rank the same number of steps: pad or drop the last batches.",
    "handler": "let the error end the job, or let all ranks agree to skip the step with an all_reduce.",
}


@dataclass(frozen=True)
class Divergence:
    """`guard` stands over the line of `side`. A `rival` is a handler that may be the place instead."""

    guard: Guard
    side: Side
    rival: Guard | None = None

    @property
    def fix(self) -> str:
        by_data = self.guard.kind == "if" and not self.guard.rank_test
        return _FIXES["by data" if by_data else self.guard.kind]

    def lines(self) -> list[str]:
        guard = self.guard
        how = "They parted" if guard.rank_test and not self.rival else "They may have parted"
        lines = [f"{how} at {short(guard.site)}  {guard.text}", *_comment(guard)]
        if self.rival:
            lines += [f"Or at {short(self.rival.site)}  {self.rival.text}", *_comment(self.rival)]
        return lines


def find_parting(wait_graph: WaitGraph, one: Side, other: Side) -> Divergence | None:
    if tuple(map(short, one.site)) == tuple(map(short, other.site)):
        return None
    ones, others = list(_guards(wait_graph, one)), list(_guards(wait_graph, other))
    shared = set(map(_identity, ones)) & set(map(_identity, others))
    candidates = [
        Divergence(guard, side)
        for side, guards in ((one, ones), (other, others))
        for guard in guards
        if _identity(guard) not in shared
    ]
    has_caught = bool(swallowed(one, [other]) or swallowed(other, [one]))
    ranked = sorted(candidates, key=lambda each: -_weight(each.guard, candidates, has_caught))
    if not ranked:
        return None
    # Without a record of what was caught, only a test that names the rank rules a handler out.
    handlers = (each.guard for each in ranked[1:] if each.guard.kind == "handler")
    is_clear = ranked[0].guard.kind == "handler" or ranked[0].guard.picks is not None
    return replace(ranked[0], rival=None if is_clear else next(handlers, None))


def odd_sides(wait_graph: WaitGraph, camps: Sequence[Sequence[Side]]) -> list[Side]:
    """Camps are sides that agree. All but the largest are odd; between two equals, the source decides."""
    sizes = [sum(len(side.ranks) for side in camp) for camp in camps]
    everyone = [side for camp in camps for side in camp]
    if camps[1:] and sizes.count(max(sizes)) == 1:
        largest = set(camps[sizes.index(max(sizes))])
        return [side for side in everyone if side not in largest]
    if len(camps) != 2:
        return everyone
    catchers = [camp for camp, rest in (camps, camps[::-1]) if any(swallowed(side, rest) for side in camp)]
    if len(catchers) == 1:
        return list(catchers[0])
    if parting := find_parting(wait_graph, camps[0][0], camps[1][0]):
        picked = [camp for camp in camps if any(_is_picked(parting.guard, side) for side in camp)]
        if picked:
            return list(picked[0])
        under, beside = camps if parting.side in camps[0] else camps[::-1]
        is_two_way = any(g.site == parting.guard.site for g in _guards(wait_graph, beside[0]))
        if not is_two_way:
            return list(under if parting.guard.kind in ("if", "loop") else beside)
    return everyone


def swallowed(side: Side, others: Sequence[Side]) -> list[Caught]:
    """The exceptions that a side has caught more often than any other."""
    usual: dict[str, int] = {}
    for caught in (c for other in others for process in other.processes for c in process.view.caught):
        usual[short(caught.site)] = max(usual.get(short(caught.site), 0), caught.count)
    own = {caught.site: caught for process in side.processes for caught in process.view.caught}
    own = {site: caught for site, caught in own.items() if not echo_line(caught.summary)}
    return [caught for caught in own.values() if caught.count > usual.get(short(caught.site), 0)][
        -_MAX_CAUGHT:
    ]


def handled(side: Side) -> Caught | None:
    """The exception that was in flight at a side's last call, or when it left."""
    views = [process.view for process in side.processes]
    calls = [view.calls[entry.call] for view in views for entry in view.recent[-1:]]
    lines = {site for call in calls for site in call.site[:1]}  # an error from the call itself is its effect
    at_the_end = (view.handling for view in views if view.handling and view.handling.site not in lines)
    found = filter(None, (*at_the_end, *(call.handling for call in calls)))
    return next((caught for caught in found if not echo_line(caught.summary)), None)


def exception_lines(odd: Sequence[Side], others: Sequence[Side]) -> list[str]:
    lines = []
    for side in odd[:_MAX_CAUGHT]:
        who, live = name_ranks(side.ranks), handled(side)
        lines += [f"{who} got there while handling {_exception(live)}"] if live else []
        caught = (each for each in swallowed(side, others) if not live or each.summary != live.summary)
        lines += [f"{who} swallowed {_exception(each)}" for each in caught]
    return lines


def _is_picked(guard: Guard, side: Side) -> bool:
    return guard.picks in ([p.index for p in side.processes] if guard.by_index else side.ranks)


def _exception(caught: Caught) -> str:
    return caught.summary + f" (raised at {short(caught.site)})" * bool(caught.site)


def _guards(wait_graph: WaitGraph, side: Side) -> Iterator[Guard]:
    for site in side.site:
        if excerpt := wait_graph.excerpts.get(site):
            yield from excerpt.guards


def _identity(guard: Guard) -> tuple[str, str, bool]:
    return guard.kind, short(guard.site), guard.branch


def _weight(guard: Guard, among: Sequence[Divergence], has_caught: bool) -> int:
    """A `raise` that a handler covers does not leave by itself, so there the handler is what counts."""
    if guard.kind != "handler":
        return _WEIGHTS[guard.kind] + _TESTS_RANK * bool(guard.rank_test)
    covers_an_exit = guard.raises and any(
        each.guard.kind == "exit" and each.guard.rank_test for each in among
    )
    return _WEIGHTS["handler"] + _TESTS_RANK * bool(has_caught or covers_an_exit)


def _comment(guard: Guard) -> list[str]:
    if guard.kind == "handler":
        site, _, text = guard.raises.partition(": ")
        return ["which swallows errors" + (f", such as {short(site)}  {text}" if site else ".")]
    is_elsewhere = guard.rank_test not in ("", guard.site)
    return [f"which depends on the rank through {short(guard.rank_test)}."] if is_elsewhere else []
