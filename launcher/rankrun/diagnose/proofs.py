"""From a standoff to the finding that proves a job wrong, if there is one."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rankrun.core.snapshots import Call, Entry
from rankrun.core.tracebacks import echo_line
from rankrun.diagnose import activity
from rankrun.diagnose.activity import Side, describe, short, waiting_in
from rankrun.diagnose.deadlock import Deadlock, find_deadlock
from rankrun.diagnose.divergence import exception_lines, find_parting, handled, odd_sides, swallowed
from rankrun.diagnose.mismatch import Mismatch, mismatches
from rankrun.diagnose.setup_errors import find_setup_error, groups_out_of_step
from rankrun.diagnose.wait_graph import Process, Waiter, WaitGraph
from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.ranksets import name_ranks

_SAME_ORDER = "make every rank issue the same collectives, in the same order."
_AFTER_A_SHIFT = ("collective-mismatch", "collective-data-mismatch", "collective-skipped")


@dataclass(frozen=True)
class Proof:
    """Nodes are not seen at one instant, so it holds only if the same `steps` are found again.

    A step is a group and a position. `rests_on_waits` unless the ledgers alone show it, and all of it.
    `gone` ranks are waited for in vain. `stuck` ones can do nothing more, or have taken in wrong data.
    It `follows_exception` if a rank issued the call at fault while it handled one. If it
    `shows_wrong_calls`, a rank's failure is their effect; a mere wait may be the effect of that failure.
    """

    finding: Finding
    steps: frozenset[tuple[str, int]]
    rests_on_waits: bool
    stuck: frozenset[int]
    gone: frozenset[int] = frozenset()
    follows_exception: bool = False
    shows_wrong_calls: bool = True


def prove(wait_graph: WaitGraph, gates: Mapping[str, Collection[int]]) -> Proof | None:
    return next(proofs(wait_graph, gates), None)


def proofs(
    wait_graph: WaitGraph, gates: Mapping[str, Collection[int]], unaligned: Collection[str] = ()
) -> Iterator[Proof]:
    """The most telling first. `gates` are the ranks of each gated flag.

    Positions in the `unaligned` groups mean nothing.
    """
    if proof := _gated(wait_graph, gates):
        yield proof
    unaligned = set(unaligned)
    for mismatch in (m for m in mismatches(wait_graph) if m.proven and m.group not in unaligned):
        yield Proof(
            explain_mismatch(wait_graph, mismatch),
            frozenset({(mismatch.group, mismatch.position)}),
            not mismatch.complete,
            wait_graph.waiting | {p.rank for p in mismatch.calls},
            follows_exception=_follow_an_exception(mismatch.calls.values()),
        )
        if mismatch.unaligns:
            unaligned.add(mismatch.group)
    deadlock = find_deadlock(wait_graph)
    if deadlock is None or any(each.wait.group in unaligned for each in deadlock.waiters):
        return
    steps = frozenset((each.wait.group, each.position) for each in deadlock.waiters)
    if error := find_setup_error(wait_graph, wait_graph.connecting()):
        finding = error.finding(wait_graph)
    else:
        finding = {"unfilled": _unfilled, "skipped": _skipped, "cycle": _cycle}[deadlock.kind](
            wait_graph, deadlock
        )
    follows_exception = _follow_an_exception(each.call for each in deadlock.waiters)
    yield Proof(finding, steps, True, wait_graph.waiting, deadlock.gone, follows_exception, bool(error))


def _follow_an_exception(calls: Iterable[Call]) -> bool:
    return any(call.handling and not echo_line(call.handling.summary) for call in calls)


def failed_setup(wait_graph: WaitGraph) -> Proof | None:
    """For ranks that raised an error while they connected. A race decides whether such ranks fail or hang."""
    failed = []
    for process in wait_graph.processes:
        view = process.view
        if view.handling and view.recent and (group := view.recent[-1].group) in wait_graph.groups:
            call = view.calls[view.recent[-1].call]
            if wait_graph.groups[group].pace == "meeting" and view.handling.site in call.site[:1]:
                failed.append((process, group, call))
    error = find_setup_error(wait_graph, failed)
    # Ranks that have connected to the wrong peer lose it only in their first collective.
    if not error and any(process.has_fallen for process in wait_graph.processes):
        error = groups_out_of_step(wait_graph, wait_graph.connecting())
    return Proof(error.finding(wait_graph), frozenset(), False, wait_graph.waiting) if error else None


def traced_back(proof: Proof, pairings: Mapping[str, Finding]) -> Proof:
    """`pairings` tell, by group, of unlike calls that answered each other, as NCCL lets them.

    If the same ranks later differ from the rest, that was where they fell out of step.
    """
    later = proof.finding
    earlier = next((pairings[group] for group, _ in proof.steps if group in pairings), None)
    if earlier is None or later.code not in _AFTER_A_SHIFT:
        return proof
    ranks, others = set(earlier.ranks), set(later.ranks)
    if not (ranks <= others or ranks.isdisjoint(others)):
        return proof
    headline, _, details = earlier.message.partition("\n")
    sequel = f"The ranks have been out of step since then, and now {later.message}".replace(
        "now deadlock: ", "now "
    )
    message = f"{headline.partition(';')[0]}\n{details}\n\n{sequel}"
    locations = tuple(dict.fromkeys([*earlier.locations, *later.locations]))
    finding = replace(
        earlier, code="collective-mismatch", severity="error", message=message, locations=locations
    )
    return replace(proof, finding=finding)


def explain_mismatch(wait_graph: WaitGraph, mismatch: Mismatch) -> Finding:
    camps: dict[object, list[tuple[int, Process, str, tuple[str, ...]]]] = {}
    operation, *other_operations = {call.operation for call in mismatch.calls.values()}
    for process, call in mismatch.calls.items():
        row = (process.rank, process, describe(call, not other_operations), wait_graph.site_of(process, call))
        camps.setdefault((call.operation, call.family, call.terms, call.form, call.reduction), []).append(row)
    sided = [activity.sides(camp) for camp in camps.values()]
    odd = odd_sides(wait_graph, sided)
    who, step = _who(odd), f"collective {mismatch.position} of {_group(wait_graph, mismatch.group)}"
    usual = _without([side for camp in sided for side in camp], odd)
    others = _who(usual) if len(_ranks(usual)) == 1 else "the other ranks"
    what = "reduce operations" if mismatch.about == "reduction" else "shapes or dtypes"
    of_data = f"{who} gave {operation} " + (f"other {what} than {others}" if usual else f"different {what}")
    of_calls = f"{who} issued {f'another call than {others}' if usual else 'different calls'} as {step}"
    if mismatch.about == "views":
        headline = f"{of_data}; the job goes on, since they may be views of the same bytes"
        fix = "give it the same shape and dtype on every rank. No action is needed if these views are meant."
        return _parted(wait_graph, "collectives-differ", "warning", headline, odd, sided, fix)
    if not mismatch.proven:
        headline = f"{of_calls}; the job goes on, but its results may be wrong"
        finding = _parted(wait_graph, "collectives-differ", "warning", headline, odd, sided, _SAME_ORDER)
        reason = "NCCL's barrier is an all-reduce of one number, so these calls answer each other."
        return (
            replace(finding, message=f"{finding.message}\n\n{reason}")
            if mismatch.about == "barrier"
            else finding
        )
    is_one_line = len({tuple(map(short, side.site)) for camp in sided for side in camp}) == 1
    if mismatch.about != "operation" and is_one_line:
        fix = "give it the same shape and dtype on every rank; pad ragged data, or use all_gather_object."
        if mismatch.about == "reduction":
            fix = "give it the same ReduceOp on every rank."
        return _parted(wait_graph, "collective-data-mismatch", "error", of_data, odd, sided, fix)
    return _parted(wait_graph, "collective-mismatch", "error", of_calls, odd, sided, _SAME_ORDER)


def _gated(wait_graph: WaitGraph, gates: Mapping[str, Collection[int]]) -> Proof | None:
    firsts: dict[tuple[str, str], tuple[Process, Entry]] = {}
    for process in wait_graph.processes:
        for entry in (entry for entry in process.view.gated if entry.group in wait_graph.groups):
            firsts.setdefault((entry.group, process.view.calls[entry.call].gate), (process, entry))
    for (group, flag), (process, entry) in firsts.items():
        ranks, gate = {p.rank for p in wait_graph.members(group).values() if p}, gates.get(flag)
        if gate and (outside := ranks.difference(gate, [process.rank])):
            call, inside = process.view.calls[entry.call], sorted({process.rank, *ranks} - outside)
            side = Side(describe(call), wait_graph.site_of(process, call), inside)
            paragraphs = [
                [f"{name_ranks(inside)} issued {call.operation} in code that the flag {flag} gates"],
                activity.table(wait_graph, [side]),
                [f"It also needs {name_ranks(outside)}, outside the gate."],
            ]
            fix = "keep collectives out of the gated context; put them in the block, which every rank runs."
            found = activity.finding(
                wait_graph, "collective-gated", "error", paragraphs, fix, inside, side.site
            )
            return Proof(found, frozenset({(group, entry.position)}), False, wait_graph.waiting | set(inside))
    return None


def _unfilled(wait_graph: WaitGraph, deadlock: Deadlock) -> Finding:
    first, waiting = deadlock.waiters[0], _waiting(wait_graph, deadlock.waiters)
    world = wait_graph.groups[first.wait.group].world
    size, job, came = first.process.claims[world].size, len(wait_graph.hosts), len(wait_graph.worlds[world])
    headline = f"deadlock: a rendezvous expects {size} ranks, and only {came} can come"
    remark = f"The job has {job} rank{'s' * (job != 1)}, and none of its processes is free to join."
    fix = "look for a world size, such as WORLD_SIZE, left by an earlier phase; rankrun.spawn leaves none."
    paragraphs = [[headline], activity.table(wait_graph, _with_the_rest(wait_graph, waiting)), [remark]]
    sites = [site for side in waiting for site in side.site]
    return activity.finding(wait_graph, "world-unfilled", "error", paragraphs, fix, _ranks(waiting), sites)


def _skipped(wait_graph: WaitGraph, deadlock: Deadlock) -> Finding:
    waiting, gone = _waiting(wait_graph, deadlock.waiters), activity.sides_of_ranks(wait_graph, deadlock.gone)
    for side in gone:  # where they are now says nothing of where they parted
        side.site = ()
    # Members that issued the call and went on are on the waiters' side.
    first, group = deadlock.waiters[0], deadlock.waiters[0].wait.group
    came = {p.rank for p in wait_graph.members(group).values() if p and p.count(group) >= first.position}
    ahead = activity.sides_of_ranks(wait_graph, came - set(_ranks(waiting)) - deadlock.gone)
    odd = odd_sides(wait_graph, [[*waiting, *ahead], gone])
    odd = gone if len(odd) == len(waiting) + len(ahead) + len(gone) else odd
    waits = "waits" if len(set(_ranks(waiting))) == 1 else "wait"
    have = "has" if len(deadlock.gone) == 1 else "have"
    living = (p.view for side in gone for p in side.processes if not p.is_over)
    has_moved_on = any(claim.state != "left" for view in living for claim in view.claims)
    done = "left the process group" if has_moved_on else "already finished"
    headline = f"deadlock: {_who(waiting)} {waits} for {_who(gone)}, which {have} {done}"
    fix = "make every rank reach the same collectives; look for an early return or an uneven loop."
    return _parted(wait_graph, "collective-skipped", "error", headline, odd, [[*waiting, *ahead], gone], fix)


def _cycle(wait_graph: WaitGraph, deadlock: Deadlock) -> Finding:
    camps = [[side] for side in _waiting(wait_graph, deadlock.waiters)]
    odd, everyone = odd_sides(wait_graph, camps), [camp[0] for camp in camps]
    usual = _without(everyone, odd)
    headline = f"deadlock: {f'{_who(odd)} and {_who(usual)}' if usual else _who(odd)} wait for each other"
    fix = _SAME_ORDER
    if all(wait_graph.groups[each.wait.group].pace == "channel" for each in deadlock.waiters):
        fix = (
            "pair each send with a recv of the same tag, in an order that can finish, or use isend and irecv."
        )
    return _parted(wait_graph, "collective-cycle", "error", headline, odd, camps, fix)


def _parted(
    wait_graph: WaitGraph,
    code: str,
    severity: Severity,
    headline: str,
    odd: Sequence[Side],
    camps: Sequence[Sequence[Side]],
    fix: str,
) -> Finding:
    everyone = [side for camp in camps for side in camp]
    usual = sorted(_without(everyone, odd), key=lambda side: -len(side.ranks))
    other = next(iter([*usual, *odd[1:]]), None)
    parting = find_parting(wait_graph, odd[0], other) if other else None
    if handled(odd[0]) and not any(map(handled, usual)):
        parting, fix = (
            None,
            "start with that error, and keep collectives out of `except` and `finally` blocks.",
        )
    shown = [*odd, *usual] if severity == "warning" else _with_the_rest(wait_graph, [*odd, *usual])
    paragraphs = [
        [headline],
        activity.table(wait_graph, shown),
        [*(parting.lines() if parting else ()), *exception_lines(odd, usual)],
    ]
    guards = [parting.guard, parting.rival] if parting else []
    sites = [*odd[0].site[:1], *(g.site for g in guards if g), *odd[0].site[1:3]]
    sites += [guard.raises.partition(": ")[0] for guard in guards if guard]
    sites += [caught.site for caught in (handled(odd[0]), *swallowed(odd[0], usual)) if caught]
    sites += [site for side in [*odd[1:], *usual] for site in side.site[:3]]
    fix = parting.fix if parting and code != "collective-cycle" else fix
    return activity.finding(wait_graph, code, severity, paragraphs, fix, _ranks(odd), sites)


def _waiting(wait_graph: WaitGraph, waiters: Sequence[Waiter]) -> list[Side]:
    each_once = {each.process: each for each in waiters}.values()
    return activity.sides(
        (w.process.rank, w.process, waiting_in(wait_graph, w), wait_graph.site_of(w.process, w.call))
        for w in each_once
    )


def _with_the_rest(wait_graph: WaitGraph, shown: Sequence[Side]) -> list[Side]:
    return [*shown, *activity.sides_of_ranks(wait_graph, wait_graph.hosts.keys() - _ranks(shown))]


def _group(wait_graph: WaitGraph, group: str) -> str:
    is_everyone = len(wait_graph.members(group)) == len(wait_graph.hosts)
    return "the job" if is_everyone else f"the group of {wait_graph.name_members(group)}"


def _without(sides: Sequence[Side], others: Sequence[Side]) -> list[Side]:
    excluded = set(others)
    return [side for side in sides if side not in excluded]


def _ranks(sides: Sequence[Side]) -> list[int]:
    return [rank for side in sides for rank in side.ranks]


def _who(sides: Sequence[Side]) -> str:
    return name_ranks(_ranks(sides))
