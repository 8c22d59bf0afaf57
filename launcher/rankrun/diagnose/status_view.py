"""Builds the status view that `rankrun status` and `rankrun explain` show."""

from collections.abc import Collection, Mapping

from rankrun.core.snapshots import Task
from rankrun.core.status_view import Frame, Lane, StatusView, Step, StepState
from rankrun.diagnose import activity
from rankrun.diagnose.activity import short_site, short_sites
from rankrun.diagnose.wait_graph import Process, WaitGraph
from rankrun_preflight.ranksets import format_ranks

_MAX_LANES = 200
_MAX_TASK_LANES = 50
_MAX_STEPS = 24
_STEPS_BEFORE_DIVERGENCE = 12
_Positions = dict[str, list[int]]


def build_status_view(
    wait_graph: WaitGraph,
    taken: float,
    at_fault: Collection[int],
    divergent: Collection[tuple[str, int]],
    slowest: str,
    outcomes: Mapping[int, str],
) -> StatusView:
    """Builds a status view in which ranks with the same activity and stack share a lane.

    `divergent` holds the groups and positions at which ranks disagree. `outcomes` says how the failed ranks
    ended.
    """
    merged: dict[object, tuple[Process | None, str, list[int]]] = {}
    for rank in wait_graph.hosts:
        process, doing, _ = activity.locate_rank(wait_graph, rank)
        doing = outcomes.get(rank, doing)
        stack = short_sites(process.snapshot.stack) if process else ()
        merged.setdefault((rank not in at_fault, doing, stack), (process, doing, []))[2].append(rank)
    chosen = sorted(merged.values(), key=lambda lane: (lane[2][0] not in at_fault, lane[2][0]))
    names: dict[str, str] = {}
    by_group: _Positions = {}
    for group, position in divergent:
        by_group.setdefault(group, []).append(position)
    lanes = [
        _lane(wait_graph, *lane, lane[2][0] in at_fault, by_group, names) for lane in chosen[:_MAX_LANES]
    ]
    if rest := [rank for _, _, ranks in chosen[_MAX_LANES:] for rank in ranks]:
        lanes.append(_lane(wait_graph, None, "in other places", rest, False, by_group, names))
    return StatusView(taken, (*lanes, *_task_lanes(wait_graph, at_fault)), slowest)


def _task_lanes(wait_graph: WaitGraph, at_fault: Collection[int]) -> list[Lane]:
    """Returns a lane for each kind of thread and child process, those of the ranks at fault first."""
    merged: dict[tuple[bool, str, tuple[str, ...]], tuple[Task, set[int]]] = {}
    for rank, tasks in wait_graph.tasks.items():
        for task in (each for each in tasks if each.role != "main"):
            key = (rank not in at_fault, activity.name_task(task), short_sites(task.stack))
            merged.setdefault(key, (task, set()))[1].add(rank)
    lanes = []
    for key in sorted(merged)[:_MAX_TASK_LANES]:
        (is_innocent, name, _), (task, ranks) = key, merged[key]
        hosts, stack = wait_graph.name_hosts(ranks), _frames(wait_graph, task.stack)
        lanes.append(Lane(format_ranks(ranks), hosts, f"in {name}", not is_innocent, tuple(stack), task=name))
    return lanes


def _lane(
    wait_graph: WaitGraph,
    process: Process | None,
    doing: str,
    ranks: list[int],
    is_at_fault: bool,
    divergent: _Positions,
    names: dict[str, str],
) -> Lane:
    hosts = wait_graph.name_hosts(ranks)
    if process is None:
        return Lane(format_ranks(ranks), hosts, doing, is_at_fault)
    waiter = wait_graph.longest_wait(process)
    if waiter and doing.startswith("in ") and (seconds := process.clock - waiter.wait.since) >= 1:
        doing += f", for {seconds:.0f} s"
    parents = [p for p in wait_graph.by_rank[process.rank] if p.snapshot.awaits_child and p is not process]
    stack = tuple(
        frame for each in (*parents[:1], process) for frame in _frames(wait_graph, each.snapshot.stack)
    )
    return Lane(
        format_ranks(ranks), hosts, doing, is_at_fault, stack, _steps(wait_graph, process, divergent, names)
    )


def _frames(wait_graph: WaitGraph, stack: tuple[str, ...]) -> list[Frame]:
    frames = []
    for text in reversed(stack):
        site, _, function = text.rpartition(":")
        file, _, line = site.rpartition(":")
        excerpt = wait_graph.excerpts.get(site)
        frames.append(Frame(file, int(line), function, excerpt.text if excerpt else "", excerpt is not None))
    return frames


def _steps(
    wait_graph: WaitGraph, process: Process, divergent: _Positions, names: dict[str, str]
) -> tuple[Step, ...]:
    """Returns a process's latest calls, ending at the divergence point if there is one.

    A rank whose mismatched call returned may have left that point far behind.
    """
    recent = {(entry.group, entry.position): entry for entry in process.snapshot.recent}
    calls = {step: process.snapshot.calls[entry.call] for step, entry in recent.items()}
    own = ((group, position) for group in process.snapshot.histories for position in divergent.get(group, ()))
    for group, position in (step for step in own if process.call_at(*step) and step not in recent):
        earlier = ((group, before) for before in range(position - _STEPS_BEFORE_DIVERGENCE, position + 1))
        calls = {step: call for step in earlier if (call := process.call_at(*step))}
    waiting = {(wait.group, wait.last) for wait in process.waits if wait.blocking != "none"}
    steps = []
    for (group, position), call in calls.items():
        entry = recent.get((group, position)) or process.snapshot.recent[0]
        state: StepState = "waiting" if (group, position) in waiting else "issued"
        if position in divergent.get(group, ()):
            state = "parted"
        site = short_site(call.site[0]) if call.site else ""
        name = _group_name(wait_graph, group, call.operation, names)
        steps.append(
            Step(name, position, call.operation, call.detail, site, round(process.clock - entry.at, 3), state)
        )
        if state == "parted":
            break
    return tuple(steps[-_MAX_STEPS:])


def _group_name(wait_graph: WaitGraph, group: str, operation: str, names: dict[str, str]) -> str:
    """Returns a readable name for a group that no other group has. `names` holds the names given so far."""
    if group not in names:
        name = "unknown"
        if group in wait_graph.groups:
            members, is_meeting = wait_graph.members(group), wait_graph.groups[group].kind == "meeting"
            name = "all ranks" if len(members) == len(wait_graph.hosts) else wait_graph.name_members(group)
            name = f"{operation}, {name}" if is_meeting else name
        alike = sum(other.partition(" (")[0] == name for other in names.values())
        names[group] = f"{name} ({alike + 1})" if alike else name
    return names[group]
