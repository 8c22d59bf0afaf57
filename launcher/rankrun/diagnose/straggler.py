"""Names the stragglers that other ranks are waiting for, when nothing proves a deadlock."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rankrun.diagnose import activity
from rankrun.diagnose.activity import RankBucket, describe_call, short_site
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
    """Ranks that are `waiting`, and the `slow_ranks` that they wait for and that do not wait themselves.

    `waiter` has waited longest, for `seconds`. With `on_busy_devices`, no rank is waiting for another one:
    the work on their devices is either long or stuck.
    """

    waiter: Waiter
    seconds: float
    waiting: frozenset[int]
    slow_ranks: frozenset[int]
    on_busy_devices: bool = False


def find_straggler(wait_graph: WaitGraph) -> Straggler | None:
    """Returns who is waiting for whom, or None if no rank is waiting."""
    everyone = [waiter for process in wait_graph.processes if (waiter := wait_graph.longest_wait(process))]
    if not everyone:
        return None
    busy = _on_busy_devices(wait_graph, everyone)
    waiters = [waiter for waiter in everyone if waiter.process not in busy] or everyone
    longest = max(waiters, key=lambda waiter: waiter.process.clock - waiter.wait.since)
    waiting = frozenset(waiter.process.rank for waiter in waiters)
    awaited: set[int] = set()
    for waiter in {waiter.missing: waiter for waiter in waiters}.values():
        if waiter.missing:
            awaited.update(process.rank for process in waiter.missing.processes)
        else:  # all members have made the call, so those that do not respond are holding it up
            members = filter(None, wait_graph.members(waiter.wait.group).values())
            awaited.update(p.rank for p in members if p.snapshot.condition in ("stopped", "silent"))
        # A rank that is not watched may well have made the call, so one that visibly has not comes first.
        is_explained = wait_graph.spawned and waiter.missing.processes
        if wait_graph.is_the_job(wait_graph.groups[waiter.wait.group].world) and not is_explained:
            awaited.update(waiter.missing.unclaimed)
    seconds, are_all_busy = longest.process.clock - longest.wait.since, len(busy) == len(everyone)
    return Straggler(longest, seconds, waiting, frozenset(awaited - waiting), are_all_busy)


def _on_busy_devices(wait_graph: WaitGraph, waiters: Sequence[Waiter]) -> set[Process]:
    """Returns the processes whose device has a call next in line that every member has made.

    If a member has that call queued behind another one, the wait counts as busy only if the member's does.
    """
    behind: dict[str, list[Process]] = {}
    for waiter in waiters:
        is_next = waiter.wait.first in (0, waiter.position)
        if wait_graph.groups[waiter.wait.group].runs_ahead and not (waiter.missing and is_next):
            behind.setdefault(waiter.wait.group, []).append(waiter.process)
    blockers = _members_with_call_queued(wait_graph, behind)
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


def _members_with_call_queued(wait_graph: WaitGraph, groups: Iterable[str]) -> dict[str, set[Process]]:
    """Returns each group's members that have its call queued. Groups with a stopped member are left out."""
    queued = {}
    for group in groups:
        members = [process for process in wait_graph.members(group).values() if process]
        if all(process.snapshot.condition != "stopped" for process in members):
            queued[group] = {p for p in members if any(w.queued and w.group == group for w in p.waits)}
    return queued


def explain_straggler(wait_graph: WaitGraph, straggler: Straggler, seconds: float, is_fatal: bool) -> Finding:
    """Returns the finding for a long wait: a warning, or an error if --hang-timeout has run out."""
    code, severity = _FATAL if is_fatal else _NOTICE
    have = "has" if len(straggler.waiting) == 1 else "have"
    waited = f"{name_ranks(straggler.waiting)} {have} waited {seconds:.0f} s"
    if error := find_setup_error(wait_graph, wait_graph.connecting()):
        finding = replace(error, headline=f"{waited}: {error.headline}").finding(wait_graph)
        return replace(finding, code=code, severity=severity)
    reason, fix = reason_and_fix(wait_graph, straggler, is_fatal)
    slow = activity.buckets_of_ranks(wait_graph, straggler.slow_ranks)
    waiting = activity.buckets_of_ranks(wait_graph, straggler.waiting)
    paragraphs = [[f"{waited} {reason}"], activity.format_table(wait_graph, [*slow, *waiting])]
    paragraphs += [_stack(bucket) for bucket in (slow or waiting)[:_STACKS_SHOWN]]
    sites = [site for bucket in [*slow, *waiting] for site in bucket.site[:3]]
    ranks = straggler.slow_ranks or straggler.waiting
    return activity.make_finding(wait_graph, code, severity, paragraphs, fix, ranks, sites)


def reason_and_fix(wait_graph: WaitGraph, straggler: Straggler, is_fatal: bool) -> tuple[str, str]:
    """Returns the words that follow "rank 1 has waited 20 s", and the advice."""
    waiter = straggler.waiter
    if straggler.slow_ranks:
        slow = name_ranks(straggler.slow_ranks)
        if is_fatal:
            return f"for {slow}", f"find out what is holding up {slow}, or raise --hang-timeout."
        return (
            f"for {slow}",
            "no action is needed if this wait is expected. --hang-timeout sets a limit on it.",
        )
    if straggler.on_busy_devices:
        return (
            "for their devices, which are either busy or stuck in a collective",
            "unless the devices really have that much work queued, check them and the network.",
        )
    operation = describe_call(waiter.call)
    if waiter.missing.unclaimed:
        return (
            f"in {operation} for {name_ranks(waiter.missing.unclaimed)} of a world other than this job",
            "unless another job is meant to join, look for a stale WORLD_SIZE left by an earlier phase.",
        )
    if waiter.missing or wait_graph.groups[waiter.wait.group].runs_ahead:
        return (
            "for each other, which is a deadlock unless another thread or a device unblocks one of them",
            "make every rank call its collectives, sends and receives in an order that can finish.",
        )
    return (
        f"in {operation}, although every member of the process group has called it",
        "unless this collective is just slow, check the network and the call order in overlapping groups.",
    )


def _stack(bucket: RankBucket) -> list[str]:
    """Formats a bucket's stack, innermost last: the user's own frames and the frame that is running."""
    stack = bucket.processes[0].snapshot.stack if bucket.processes else ()
    own = [frame for frame in stack if frame.rpartition(":")[0] in bucket.processes[0].snapshot.site]
    frames = list(dict.fromkeys([*stack[:1], *own[:_FRAMES_SHOWN]]))
    lines = ["  {} in {}".format(*short_site(frame).rsplit(":", 1)) for frame in reversed(frames)]
    return [f"Stack of {name_ranks(bucket.ranks)}:", *lines] if lines[1:] else []
