"""Says who is holding up the ranks that wait, where nothing proves that they wait in vain."""

from dataclasses import dataclass

from rankrun.diagnose import rows
from rankrun.diagnose.doings import describe, short
from rankrun.diagnose.rows import Side
from rankrun.diagnose.standoff import Standoff, Waiter
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_ranks

_STACKS_SHOWN = 3
_FRAMES_SHOWN = 4


@dataclass(frozen=True)
class Delay:
    """`holders` are awaited, and do not wait themselves. `waiter` has waited longest, for `seconds`."""

    waiter: Waiter
    seconds: float
    waiting: frozenset[int]
    holders: frozenset[int]


def find_delay(standoff: Standoff) -> Delay | None:
    waiters = [each for process in standoff.processes if (each := standoff.longest_wait(process))]
    if not waiters:
        return None
    longest = max(waiters, key=lambda each: each.process.clock - each.wait.since)
    waiting = frozenset(each.process.rank for each in waiters)
    awaited: set[int] = set()
    for each in {each.absent: each for each in waiters}.values():
        # If all have issued the call, it is held up by those that are not seen to be in it.
        members = each.absent.processes if each.absent else standoff.members(each.wait.group).values()
        awaited.update(
            p.rank for p in members if p and (each.absent or p.view.condition in ("stopped", "silent"))
        )
        if standoff.is_the_job(standoff.groups[each.wait.group].world):
            awaited.update(each.absent.vacant)
    return Delay(longest, longest.process.clock - longest.wait.since, waiting, frozenset(awaited - waiting))


def explain_delay(standoff: Standoff, delay: Delay, seconds: float, is_fatal: bool) -> Finding:
    holders, waiting = (rows.sides_of_ranks(standoff, ranks) for ranks in (delay.holders, delay.waiting))
    who, operation = name_ranks(delay.waiting), describe(delay.waiter.call)
    waited = f"{who} {'has' if len(delay.waiting) == 1 else 'have'} waited {seconds:.0f} s"
    fix = "if that is as it should be, nothing: rankrun stops a job only on proof, or after --hang-timeout."
    if holders:
        headline = f"{waited} for {name_ranks(delay.holders)}"
    elif vacant := delay.waiter.absent.vacant:
        headline = f"{waited} in {operation}, for {name_ranks(vacant)} of a world that is not this job's"
    elif delay.waiter.absent:
        headline = f"{waited} for each other, unless another thread or the device sets one free"
    else:
        headline = f"{waited} in {operation}, which all its members have issued"
        fix = (
            "unless it is a long one, check the network and the devices, and the order of overlapping groups."
        )
    if is_fatal:
        fix = "see what holds them up, or raise --hang-timeout."
    paragraphs = [[headline], rows.table(standoff, [*holders, *waiting])]
    paragraphs += [_stack(side) for side in (holders or waiting)[:_STACKS_SHOWN]]
    sites = [site for side in [*holders, *waiting] for site in side.site[:3]]
    at_fault = delay.holders or delay.waiting
    if is_fatal:
        return rows.finding(standoff, "hang-timeout", "error", paragraphs, fix, at_fault, sites)
    return rows.finding(standoff, "ranks-waiting", "warning", paragraphs, fix, at_fault, sites)


def _stack(side: Side) -> list[str]:
    """Innermost last: the user's own frames, and the one that is running."""
    stack = side.processes[0].view.stack if side.processes else ()
    own = [frame for frame in stack if frame.rpartition(":")[0] in side.processes[0].view.site]
    frames = list(dict.fromkeys([*stack[:1], *own[:_FRAMES_SHOWN]]))
    lines = ["  {} in {}".format(*short(frame).rsplit(":", 1)) for frame in reversed(frames)]
    return [f"The stack of {name_ranks(side.ranks)}:", *lines] if lines[1:] else []
