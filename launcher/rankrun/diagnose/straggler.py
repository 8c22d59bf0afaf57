"""Says who is holding up the ranks that wait, where nothing proves that they wait in vain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankrun.diagnose import activity
from rankrun.diagnose.activity import Side, describe, short
from rankrun.diagnose.setup_errors import find_setup_error
from rankrun.diagnose.wait_graph import Process, Waiter, WaitGraph
from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.ranksets import name_ranks

_STACKS_SHOWN = 3
_FRAMES_SHOWN = 4
_FATAL: tuple[str, Severity] = ("hang-timeout", "error")
_NOTICE: tuple[str, Severity] = ("ranks-waiting", "warning")


@dataclass(frozen=True)
class Straggler:
    """`holders` are awaited, and do not wait themselves. `waiter` has waited longest, for `seconds`.

    If it is `on_busy_devices`, no rank waits for another: their devices' work is either long or stuck.
    """

    waiter: Waiter
    seconds: float
    waiting: frozenset[int]
    holders: frozenset[int]
    on_busy_devices: bool = False


def find_straggler(wait_graph: WaitGraph) -> Straggler | None:
    everyone = [each for process in wait_graph.processes if (each := wait_graph.longest_wait(process))]
    if not everyone:
        return None
    busy = _on_busy_devices(wait_graph, everyone)
    waiters = [each for each in everyone if each.process not in busy] or everyone
    longest = max(waiters, key=lambda each: each.process.clock - each.wait.since)
    waiting = frozenset(each.process.rank for each in waiters)
    awaited: set[int] = set()
    for each in {each.absent: each for each in waiters}.values():
        # If all have issued the call, it is held up by those that are not seen to be in it.
        members = each.absent.processes if each.absent else wait_graph.members(each.wait.group).values()
        awaited.update(
            p.rank for p in members if p and (each.absent or p.view.condition in ("stopped", "silent"))
        )
        if wait_graph.is_the_job(wait_graph.groups[each.wait.group].world):
            awaited.update(each.absent.vacant)
    seconds, are_all_busy = longest.process.clock - longest.wait.since, len(busy) == len(everyone)
    return Straggler(longest, seconds, waiting, frozenset(awaited - waiting), are_all_busy)


def _on_busy_devices(wait_graph: WaitGraph, waiters: Sequence[Waiter]) -> set[Process]:
    """Those whose device has a call next that every member has issued.

    A member may have that call queued behind another. The wait is then as good as that member's own.
    """

    def members_with_it_queued(group: str) -> list[Process] | None:
        members = [process for process in wait_graph.members(group).values() if process]
        if any(process.view.condition == "stopped" for process in members):
            return None
        return [p for p in members if any(wait.queued and wait.group == group for wait in p.waits)]

    behind: dict[str, list[Process]] = {}
    for each in waiters:
        is_next = each.wait.first in (0, each.position)
        if wait_graph.groups[each.wait.group].runs_ahead and not (each.absent and is_next):
            behind.setdefault(each.wait.group, []).append(each.process)
    blockers = {
        group: set(queued) for group in behind if (queued := members_with_it_queued(group)) is not None
    }
    blocked_by: dict[Process, list[str]] = {}
    for group, processes in blockers.items():
        for process in processes:
            blocked_by.setdefault(process, []).append(group)
    busy: set[Process] = set()
    free = [group for group, processes in blockers.items() if not processes]
    while free:
        for process in behind[free.pop()]:
            busy.add(process)
            for group in blocked_by.get(process, ()):
                blockers[group].remove(process)
                if not blockers[group]:
                    free.append(group)
    return busy


def explain_straggler(wait_graph: WaitGraph, delay: Straggler, seconds: float, is_fatal: bool) -> Finding:
    holders, waiting = (
        activity.sides_of_ranks(wait_graph, ranks) for ranks in (delay.holders, delay.waiting)
    )
    who, operation = name_ranks(delay.waiting), describe(delay.waiter.call)
    waited = f"{who} {'has' if len(delay.waiting) == 1 else 'have'} waited {seconds:.0f} s"
    code, severity = _FATAL if is_fatal else _NOTICE
    connecting = wait_graph.connecting()
    if error := find_setup_error(wait_graph, connecting):
        finding = replace(error, headline=f"{waited}: {error.headline}").finding(wait_graph)
        return replace(finding, code=code, severity=severity)
    fix = "no action is needed if this wait is expected. --hang-timeout sets a limit on it."
    if holders:
        headline = f"{waited} for {name_ranks(delay.holders)}"
        fix = "see what holds them up, or raise --hang-timeout." if is_fatal else fix
    elif delay.on_busy_devices:
        headline = f"{waited} for their devices, which are either busy or stuck in a collective"
        fix = "unless the devices have that much work queued, check them and the network."
    elif vacant := delay.waiter.absent.vacant:
        headline = f"{waited} in {operation}, for {name_ranks(vacant)} of a world that is not this job's"
        fix = "unless another job is to join, look for a WORLD_SIZE that an earlier phase has left."
    elif delay.waiter.absent or wait_graph.groups[delay.waiter.wait.group].runs_ahead:
        headline = (
            f"{waited} for each other, which is a deadlock unless another thread or a device sets one free"
        )
        fix = "make every rank issue its collectives and transfers in an order that can finish."
    else:
        headline = f"{waited} in {operation}, which all its members have issued"
        fix = "unless it is a long one, check the network, and the order of overlapping groups."
    paragraphs = [[headline], activity.table(wait_graph, [*holders, *waiting])]
    paragraphs += [_stack(side) for side in (holders or waiting)[:_STACKS_SHOWN]]
    sites = [site for side in [*holders, *waiting] for site in side.site[:3]]
    return activity.finding(
        wait_graph, code, severity, paragraphs, fix, delay.holders or delay.waiting, sites
    )


def _stack(side: Side) -> list[str]:
    """Innermost last: the user's own frames, and the one that is running."""
    stack = side.processes[0].view.stack if side.processes else ()
    own = [frame for frame in stack if frame.rpartition(":")[0] in side.processes[0].view.site]
    frames = list(dict.fromkeys([*stack[:1], *own[:_FRAMES_SHOWN]]))
    lines = ["  {} in {}".format(*short(frame).rsplit(":", 1)) for frame in reversed(frames)]
    return [f"The stack of {name_ranks(side.ranks)}:", *lines] if lines[1:] else []
