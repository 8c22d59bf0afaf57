"""Explains a stall: which ranks stand still outside a collective, in which thread or process, and why."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from rankrun.core.snapshots import SystemCall, Task, TaskRole
from rankrun.diagnose import activity
from rankrun.diagnose.activity import name_task, short_site, short_sites
from rankrun.diagnose.straggler import find_straggler, reason_and_fix
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.inrank.call_sites import LIBRARY, is_user_file, kind_of
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_ranks

_STACKS_SHOWN = 5
_FRAMES_SHOWN = 4
_LIBRARY_FRAMES_SHOWN = 3
_STORAGE_FIX = "check the file system or the pipe behind that file. A dead network mount blocks for ever."


@dataclass(frozen=True)
class Cause:
    """A reason for a task to stand still, and the signs of it.

    `doing` follows "is". `frames` are substrings of the "file:line:function$" frames that the user's
    innermost line has called. A task that `awaits` others is explained by them. A cause `is_specific` if it
    cannot be just the effect of another rank's stall.
    """

    doing: str
    fix: str
    frames: tuple[str, ...] = ()
    calls: tuple[SystemCall, ...] = ()
    awaits: tuple[TaskRole, ...] = ()
    is_specific: bool = True


_STOPPED = Cause(
    "stopped by a signal", "find out what stopped it. While the job runs, kill -CONT {pid} resumes it."
)
_LOCK = Cause(
    "waiting to lock {file}",
    "find the process that holds the lock. If a job that was killed left a lock file behind, delete it.",
    activity.LOCK_LIBRARIES,
    ("lock",),
)
_EXIT = Cause(
    "at the end of its script, and cannot exit",
    "stop and join that thread or process at the end of the script, or start it with daemon=True.",
    (":_shutdown$", ":_exit_function$"),
    awaits=("thread", "process"),
)
_DEVICE = Cause(
    "waiting for its device",
    "unless the device really has that much work queued, check it and the network.",
    is_specific=False,
)
_POLLING = Cause(
    "polling in a loop", "find out why the condition that it polls for is not met.", is_specific=False
)
_UNKNOWN = Cause("standing still", "look at that line for what it waits for.", is_specific=False)
# The first that fits a task wins.
_CAUSES = (
    Cause(
        "waiting for input at a prompt",
        "nobody can answer a prompt in a batch job. Give the answer as an argument or environment variable.",
        ("/getpass.py", "/click/termui.py", "/rich/prompt.py"),
        ("input",),
    ),
    _LOCK,
    _EXIT,
    Cause(
        "waiting for its data loader",
        "look at what its workers do. With DataLoader(timeout=...), a stuck worker raises an error.",
        ("/torch/utils/data/dataloader.py", "/torchdata/", "/grain/"),
        awaits=("worker", "process", "thread"),
    ),
    Cause(
        "waiting for a child process",
        "find out what holds up that process.",
        ("/subprocess.py", "/multiprocessing/"),
        ("child",),
        awaits=("process",),
    ),
    Cause(
        "waiting for the network",
        "check the server at the other end, and give the connection a timeout.",
        ("/socket.py", "/ssl.py", "/http/client.py"),
        ("network",),
    ),
    Cause("blocked opening {file}", _STORAGE_FIX, calls=("open",)),
    Cause("blocked reading {file}", _STORAGE_FIX, calls=("read",)),
    Cause("blocked writing {file}", _STORAGE_FIX, calls=("write",)),
    Cause("blocked writing its output", "check the process that reads this output.", calls=("output",)),
    Cause("blocked in the kernel (state D)", "check the host's storage, and its dmesg.", calls=("disk",)),
    Cause(
        "waiting for a lock, a queue or another thread",
        "find out which thread should release it, and whether that thread is still alive.",
        ("/threading.py", "/queue.py", "/concurrent/futures/"),
        ("futex",),
        awaits=("thread", "process"),
        is_specific=False,
    ),
    Cause(
        "waiting in its event loop",
        "find out what its coroutines await, and give that a timeout.",
        ("/asyncio/",),
        is_specific=False,
    ),
    Cause(
        "sleeping",
        "if this sleep is intended, any --stall-timeout must be longer.",
        calls=("sleep",),
        is_specific=False,
    ),
)
# A rank that is in this code waits for other ranks, in a way that is not recorded.
_WAITS_FOR_RANKS = ("/jax/_src/distributed.py", "/torch/distributed/distributed_c10d.py", "/rendezvous.py")


@dataclass(frozen=True)
class Culprit:
    """A task that holds up its rank. If it is not the main thread, `through` says how that waits for it."""

    rank: int
    task: Task
    cause: Cause
    through: Cause | None = None


@dataclass(frozen=True)
class Stall:
    """The `culprits` of a stall, the likeliest first. With `on_devices`, the devices may just be busy."""

    culprits: tuple[Culprit, ...]
    on_devices: bool

    @property
    def ranks(self) -> frozenset[int]:
        return frozenset(culprit.rank for culprit in self.culprits)

    @property
    def is_specific(self) -> bool:
        return any(map(_is_specific, self.culprits))


def find_stall(wait_graph: WaitGraph) -> Stall:
    """Finds the tasks that hold up a job which stands still. The wait graph must have the ranks' tasks."""
    culprits = []
    for rank, tasks in wait_graph.tasks.items():
        waits = [w for process in wait_graph.by_rank.get(rank, ()) if (w := wait_graph.longest_wait(process))]
        if any(waiter.wait.blocking != "possible" for waiter in waits):
            continue
        for main in (task for task in tasks if task.role == "main"):
            if not main.stopped_pid and _has_frame(main, _WAITS_FOR_RANKS):
                continue
            culprit = follow(rank, main, tasks)
            # A collective that is merely unfinished explains a rank only if nothing else does.
            if not any(waiter.missing for waiter in waits) or _is_specific(culprit):
                culprits.append(culprit)
    culprits.sort(key=lambda each: (not _is_specific(each), each.cause is _LOCK, each.rank))
    if specific := tuple(filter(_is_specific, culprits)):
        return Stall(specific, on_devices=False)
    straggler = find_straggler(wait_graph)
    are_busy = not culprits and bool(straggler and straggler.on_busy_devices)
    return Stall(tuple(culprits), are_busy or any(each.cause is _DEVICE for each in culprits))


def cause_of(task: Task) -> Cause:
    return next(_causes_of(task))


def explain_stall(
    wait_graph: WaitGraph, stall: Stall, headline: str, note: str, is_fatal: bool, wait_is_reported: bool
) -> Finding:
    """Returns the finding. The likely cause is added to the `headline`, and the `note` follows it.

    A warning leaves out the ranks that only wait, if their `wait_is_reported` already.
    """
    if stall.culprits:
        first = stall.culprits[0]
        alike = [each.rank for each in stall.culprits if _likeness(each) == _likeness(first)]
        files = {each.task.file for each in stall.culprits if _likeness(each) == _likeness(first)}
        reason = describe_culprit(first, alike) + (" and other files" if len(files) > 1 else "")
        is_exit = first.through is _EXIT and first.cause is not _STOPPED
        fix = (_EXIT if is_exit else first.cause).fix.format(pid=first.task.stopped_pid)
        at_fault = stall.ranks
    elif straggler := find_straggler(wait_graph):
        why, fix = reason_and_fix(wait_graph, straggler, is_fatal=False)
        reason = f"{name_ranks(straggler.waiting)} {'waits' if len(straggler.waiting) == 1 else 'wait'} {why}"
        at_fault = straggler.slow_ranks or straggler.waiting
    else:
        reason, fix = "all ranks stand still", "look at the lines above for what they wait for."
        at_fault = frozenset(wait_graph.hosts.keys() - wait_graph.ended)
    doing = {each.rank: each.through or each.cause for each in reversed(stall.culprits)}
    file = _common_file(each.task for each in stall.culprits)
    rows = []
    for rank in at_fault if wait_is_reported and not is_fatal else wait_graph.hosts:
        process, text, site = activity.locate_rank(wait_graph, rank)
        if cause := doing.get(rank):
            text = "stopped, and last seen at" if cause is _STOPPED and site else _doing(cause, file)
        rows.append((rank, process, text, site))
    buckets = sorted(activity.bucket_ranks(rows), key=lambda bucket: at_fault.isdisjoint(bucket.ranks))
    paragraphs = [[f"{headline}: {reason}", note], activity.format_table(wait_graph, buckets)]
    others = [(rank, task) for rank in sorted(stall.ranks) for task in wait_graph.tasks[rank]]
    paragraphs += _stacks(wait_graph, [*((each.rank, each.task) for each in stall.culprits), *others])
    sites = [site for culprit in stall.culprits for site in own_sites(culprit.task)[:1]]
    sites += [site for bucket in buckets for site in bucket.site[:3]]
    return activity.make_finding(
        wait_graph, "job-stalled", "error" if is_fatal else "warning", paragraphs, fix, at_fault, sites
    )


def with_awaited_tasks(wait_graph: WaitGraph, finding: Finding) -> Finding:
    """Adds the threads and workers that a finding's ranks wait for, and points at their lines first."""
    culprits = [c for c in find_stall(wait_graph).culprits if c.through and c.rank in finding.ranks]
    paragraphs = _stacks(wait_graph, [(each.rank, each.task) for each in culprits])
    places = activity.locations(site for each in culprits for site in own_sites(each.task)[:1])
    message = "\n\n".join([finding.message, *map("\n".join, paragraphs)])
    return replace(finding, message=message, locations=(*places, *finding.locations))


def own_sites(task: Task) -> list[str]:
    """Returns the user's lines in a task's stack, innermost first."""
    return [site for frame in task.stack if is_user_file(site := frame.rpartition(":")[0])]


def _causes_of(task: Task) -> Iterator[Cause]:
    if task.stopped_pid:
        yield _STOPPED
    if task.polls == "lock":
        yield _LOCK
    if task.awaits_device:
        yield _DEVICE
    for cause in _CAUSES:
        if task.polls and "sleep" in cause.calls:
            break
        if task.call in cause.calls or _has_frame(task, cause.frames):
            yield cause
    yield _POLLING if task.polls else _UNKNOWN


def _has_frame(task: Task, signs: Sequence[str]) -> bool:
    called = itertools.takewhile(lambda frame: not is_user_file(frame), task.stack)
    # Every thread and every child of `multiprocessing` begins in these, whatever it goes on to do.
    frames = "".join(f"{f}$" for f in called if not f.endswith((":run", ":_bootstrap", ":_bootstrap_inner")))
    return any(sign in frames for sign in signs)


def follow(rank: int, main: Task, tasks: Sequence[Task]) -> Culprit:
    """Follows a main thread to the task that it waits for, if there is one."""
    for cause in _causes_of(main):
        if not cause.awaits:
            break
        awaited = [t for t in tasks if t.role in cause.awaits and not (cause is _EXIT and t.is_daemon)]
        culprits = [Culprit(rank, task, cause_of(task), cause) for task in awaited]
        # A bare lock says nothing of who holds it, so only a thread that is visibly stuck is blamed.
        if not (cause.is_specific or _has_frame(main, cause.frames)):
            culprits = [each for each in culprits if each.cause.is_specific]
        if culprits:
            roles = cause.awaits
            return min(culprits, key=lambda c: (not c.cause.is_specific, roles.index(c.task.role)))
    direct = (cause for cause in _causes_of(main) if cause.is_specific and not cause.awaits)
    return Culprit(rank, main, next(direct, cause_of(main)))


def _doing(cause: Cause, file: str = "") -> str:
    return cause.doing.format(file=file or "a file")


def _common_file(tasks: Iterable[Task]) -> str:
    files = {task.file for task in tasks}
    return files.pop() if len(files) == 1 else ""


def _is_specific(culprit: Culprit) -> bool:
    return culprit.cause.is_specific or bool(culprit.through and culprit.through.is_specific)


def _likeness(culprit: Culprit) -> object:
    return culprit.cause, culprit.through, culprit.task.role


def describe_culprit(culprit: Culprit, ranks: Sequence[int]) -> str:
    who, task = name_ranks(ranks), culprit.task
    doing = _doing(culprit.cause, task.file)
    if culprit.through is _EXIT:
        return f"{name_task(task)} keeps {who} from exiting"
    if task.role != "main":
        return f"{name_task(task)} of {who} is {doing}"
    return f"{who} is {doing}" if len(set(ranks)) == 1 else f"{who} are {doing}"


def _stacks(wait_graph: WaitGraph, tasks: Sequence[tuple[int, Task]]) -> list[list[str]]:
    """Formats the stacks of some ranks' tasks, with those merged that are alike."""
    merged: dict[object, list[tuple[int, Task]]] = {}
    for rank, task in tasks:
        merged.setdefault((task.role, task.name, short_sites(task.stack)), []).append((rank, task))
    stacks = []
    for alike in merged.values():
        task, ranks = alike[0][1], {rank for rank, _ in alike}
        frames, cause = _telling_frames(task.stack), cause_of(task)
        # The table shows a main thread's innermost line of the user's.
        if task.role == "main" and (cause is _EXIT or not frames or _has_only_one_line(task)):
            continue
        lines = [_format_frame(wait_graph, frame) for frame in reversed(frames)]
        file = _common_file(each for _, each in alike)
        title = f"In {name_ranks(ranks)}, {name_task(task)} is {_doing(cause, file)}"
        stacks.append([f"{title}:", *lines] if lines else [f"{title}."])
    if len(stacks) > _STACKS_SHOWN:
        return [
            *stacks[:_STACKS_SHOWN],
            [f"`rankrun explain` shows {len(stacks) - _STACKS_SHOWN} more stacks."],
        ]
    return stacks


def _telling_frames(stack: Sequence[str]) -> list[str]:
    """Returns the running frame, the innermost ones in libraries such as a trainer, and the user's own."""
    called = itertools.takewhile(lambda frame: not is_user_file(frame), stack)
    libraries = [frame for frame in called if kind_of(frame) == LIBRARY][:_LIBRARY_FRAMES_SHOWN]
    own = [frame for frame in stack if is_user_file(frame)][:_FRAMES_SHOWN]
    return list(dict.fromkeys([*stack[:1], *libraries, *own]))


def _has_only_one_line(task: Task) -> bool:
    return len(own_sites(task)) == 1 and all(kind_of(frame) != LIBRARY for frame in task.stack)


def _format_frame(wait_graph: WaitGraph, frame: str) -> str:
    site, _, function = frame.rpartition(":")
    excerpt = wait_graph.excerpts.get(site)
    return f"  {short_site(site)} in {function}  {excerpt.text if excerpt else ''}".rstrip()
