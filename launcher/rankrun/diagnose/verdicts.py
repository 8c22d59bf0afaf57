"""From a standoff to the finding that proves a job wrong, if there is one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from rankrun.diagnose import rows
from rankrun.diagnose.deadlock import Deadlock, find_deadlock
from rankrun.diagnose.doings import describe, short, waiting_in
from rankrun.diagnose.mismatch import Mismatch, mismatches
from rankrun.diagnose.parting import exception_lines, find_parting, handled, odd_sides, swallowed
from rankrun.diagnose.rows import Side
from rankrun.diagnose.standoff import Process, Standoff, Waiter
from rankrun.diagnose.views import Entry
from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.ranksets import name_ranks

_SAME_ORDER = "make every rank issue the same collectives, in the same order."


@dataclass(frozen=True)
class Proof:
    """Nodes are not seen at one instant, so it holds only if the same `steps` are found again.

    A step is a group and a position. `rests_on_waits` unless the ledgers alone show it, and all of it.
    `gone` ranks are waited for in vain. `stuck` ones can do nothing more, or have taken in wrong data.
    """

    finding: Finding
    steps: frozenset[tuple[str, int]]
    rests_on_waits: bool
    stuck: frozenset[int]
    gone: frozenset[int] = frozenset()


def prove(
    standoff: Standoff, gates: Mapping[str, Collection[int]], unaligned: Collection[str] = ()
) -> Proof | None:
    """`gates` are the ranks of each gated flag. Positions in the `unaligned` groups mean nothing."""
    if proof := _gated(standoff, gates):
        return proof
    if mismatch := next((m for m in mismatches(standoff) if m.proven and m.group not in unaligned), None):
        steps = frozenset({(mismatch.group, mismatch.position)})
        return Proof(
            explain_mismatch(standoff, mismatch),
            steps,
            not mismatch.complete,
            standoff.waiting | {p.rank for p in mismatch.calls},
        )
    deadlock = find_deadlock(standoff)
    if deadlock is None or any(each.wait.group in unaligned for each in deadlock.waiters):
        return None
    explain = {"unfilled": _unfilled, "skipped": _skipped, "cycle": _cycle}[deadlock.kind]
    steps = frozenset((each.wait.group, each.position) for each in deadlock.waiters)
    return Proof(explain(standoff, deadlock), steps, True, standoff.waiting, deadlock.gone)


def explain_mismatch(standoff: Standoff, mismatch: Mismatch) -> Finding:
    camps: dict[object, list[tuple[int, Process, str, tuple[str, ...]]]] = {}
    with_data = len({call.operation for call in mismatch.calls.values()}) == 1
    for process, call in mismatch.calls.items():
        row = (process.rank, process, describe(call, with_data), standoff.site_of(process, call))
        camps.setdefault((call.operation, call.family, call.terms, call.form), []).append(row)
    sided = [rows.sides(camp) for camp in camps.values()]
    odd = odd_sides(standoff, sided)
    who, step = _who(odd), f"collective {mismatch.position} of {_group(standoff, mismatch.group)}"
    usual = _without([side for camp in sided for side in camp], odd)
    is_all, others = not usual, _who(usual) if len(_ranks(usual)) == 1 else "the other ranks"
    if not mismatch.proven:
        headline = (
            f"the ranks issued different calls as {step}; the job goes on, but its results may be wrong"
        )
        return _parted(standoff, "collectives-differ", "warning", headline, odd, sided, _SAME_ORDER)
    if mismatch.about == "data" and len({tuple(map(short, s.site)) for camp in sided for s in camp}) == 1:
        operation = next(iter(mismatch.calls.values())).operation
        headline = f"{who} gave {operation} {'different' if is_all else 'other'} shapes or dtypes"
        headline += "" if is_all else f" than {others}"
        fix = "give it the same shape and dtype on every rank; pad ragged data, or use all_gather_object."
        return _parted(standoff, "collective-data-mismatch", "error", headline, odd, sided, fix)
    headline = f"{who} issued {'different calls' if is_all else f'another call than {others}'} as {step}"
    return _parted(standoff, "collective-mismatch", "error", headline, odd, sided, _SAME_ORDER)


def _gated(standoff: Standoff, gates: Mapping[str, Collection[int]]) -> Proof | None:
    firsts: dict[tuple[str, str], tuple[Process, Entry]] = {}
    for process in standoff.processes:
        for entry in (entry for entry in process.view.gated if entry.group in standoff.groups):
            firsts.setdefault((entry.group, process.view.calls[entry.call].gate), (process, entry))
    for (group, flag), (process, entry) in firsts.items():
        ranks, gate = {p.rank for p in standoff.members(group).values() if p}, gates.get(flag)
        if gate and (outside := ranks.difference(gate)):
            call, inside = process.view.calls[entry.call], sorted(ranks - outside)
            side = Side(describe(call), standoff.site_of(process, call), inside)
            paragraphs = [
                [f"{name_ranks(inside)} issued {call.operation} in code that the flag {flag} gates"],
                rows.table(standoff, [side]),
                [f"It also needs {name_ranks(outside)}, outside the gate."],
            ]
            fix = "keep collectives out of the gated context; put them in the block, which every rank runs."
            found = rows.finding(standoff, "collective-gated", "error", paragraphs, fix, inside, side.site)
            return Proof(found, frozenset({(group, entry.position)}), False, standoff.waiting | set(inside))
    return None


def _unfilled(standoff: Standoff, deadlock: Deadlock) -> Finding:
    first, waiting = deadlock.waiters[0], _waiting(standoff, deadlock.waiters)
    world = standoff.groups[first.wait.group].world
    size, job, came = first.process.claims[world].size, len(standoff.hosts), len(standoff.worlds[world])
    headline = f"deadlock: a rendezvous expects {size} ranks, and only {came} can come"
    remark = f"The job has {job} rank{'s' * (job != 1)}, and none of its processes is free to join."
    fix = "look for a world size, such as WORLD_SIZE, left by an earlier phase; rankrun.spawn leaves none."
    paragraphs = [[headline], rows.table(standoff, _with_the_rest(standoff, waiting)), [remark]]
    sites = [site for side in waiting for site in side.site]
    return rows.finding(standoff, "world-unfilled", "error", paragraphs, fix, _ranks(waiting), sites)


def _skipped(standoff: Standoff, deadlock: Deadlock) -> Finding:
    waiting, gone = _waiting(standoff, deadlock.waiters), rows.sides_of_ranks(standoff, deadlock.gone)
    for side in gone:  # where they are now says nothing of where they parted
        side.site = ()
    # Members that issued the call and went on are on the waiters' side.
    first, group = deadlock.waiters[0], deadlock.waiters[0].wait.group
    came = {p.rank for p in standoff.members(group).values() if p and p.count(group) >= first.position}
    ahead = rows.sides_of_ranks(standoff, came - set(_ranks(waiting)) - deadlock.gone)
    odd = odd_sides(standoff, [[*waiting, *ahead], gone])
    odd = gone if len(odd) == len(waiting) + len(ahead) + len(gone) else odd
    waits = "waits" if len(set(_ranks(waiting))) == 1 else "wait"
    have = "has" if len(deadlock.gone) == 1 else "have"
    living = (p.view for side in gone for p in side.processes if not p.is_over)
    has_moved_on = any(claim.state != "left" for view in living for claim in view.claims)
    done = "left the process group" if has_moved_on else "already finished"
    headline = f"deadlock: {_who(waiting)} {waits} for {_who(gone)}, which {have} {done}"
    fix = "make every rank reach the same collectives; look for an early return or an uneven loop."
    return _parted(standoff, "collective-skipped", "error", headline, odd, [[*waiting, *ahead], gone], fix)


def _cycle(standoff: Standoff, deadlock: Deadlock) -> Finding:
    camps = [[side] for side in _waiting(standoff, deadlock.waiters)]
    odd, everyone = odd_sides(standoff, camps), [camp[0] for camp in camps]
    usual = _without(everyone, odd)
    headline = f"deadlock: {f'{_who(odd)} and {_who(usual)}' if usual else _who(odd)} wait for each other"
    fix = _SAME_ORDER
    if all(standoff.groups[each.wait.group].pace == "channel" for each in deadlock.waiters):
        fix = (
            "pair each send with a recv of the same tag, in an order that can finish, or use isend and irecv."
        )
    return _parted(standoff, "collective-cycle", "error", headline, odd, camps, fix)


def _parted(
    standoff: Standoff,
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
    parting = find_parting(standoff, odd[0], other) if other else None
    if handled(odd[0]) and not any(map(handled, usual)):
        parting, fix = (
            None,
            "start with that error, and keep collectives out of `except` and `finally` blocks.",
        )
    shown = [*odd, *usual] if severity == "warning" else _with_the_rest(standoff, [*odd, *usual])
    paragraphs = [
        [headline],
        rows.table(standoff, shown),
        [*(parting.lines() if parting else ()), *exception_lines(odd, usual)],
    ]
    guards = [parting.guard, parting.rival] if parting else []
    sites = [*odd[0].site[:1], *(g.site for g in guards if g), *odd[0].site[1:3]]
    sites += [guard.raises.partition(": ")[0] for guard in guards if guard]
    sites += [caught.site for caught in (handled(odd[0]), *swallowed(odd[0], usual)) if caught]
    sites += [site for side in [*odd[1:], *usual] for site in side.site[:3]]
    fix = parting.fix if parting and code != "collective-cycle" else fix
    return rows.finding(standoff, code, severity, paragraphs, fix, _ranks(odd), sites)


def _waiting(standoff: Standoff, waiters: Sequence[Waiter]) -> list[Side]:
    each_once = {each.process: each for each in waiters}.values()
    return rows.sides(
        (w.process.rank, w.process, waiting_in(standoff, w), standoff.site_of(w.process, w.call))
        for w in each_once
    )


def _with_the_rest(standoff: Standoff, shown: Sequence[Side]) -> list[Side]:
    return [*shown, *rows.sides_of_ranks(standoff, standoff.hosts.keys() - _ranks(shown))]


def _group(standoff: Standoff, group: str) -> str:
    is_everyone = len(standoff.members(group)) == len(standoff.hosts)
    return "the job" if is_everyone else f"the group of {standoff.name_members(group)}"


def _without(sides: Sequence[Side], others: Sequence[Side]) -> list[Side]:
    excluded = set(others)
    return [side for side in sides if side not in excluded]


def _ranks(sides: Sequence[Side]) -> list[int]:
    return [rank for side in sides for rank in side.ranks]


def _who(sides: Sequence[Side]) -> str:
    return name_ranks(_ranks(sides))
