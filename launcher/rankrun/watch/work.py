"""Tells ranks that work without collectives, as in a compile or an evaluation, from ranks that stand still.

Each thread of a rank's process tree is compared with its previous sample. Any thread works if it computes or
moves data. A thread that the rank depends on also works if it merely wakes up, unless it is polling. When in
doubt, a thread counts as working, since that can only delay a stall's detection.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rankrun.core.snapshots import SystemCall, Task, TaskRole
from rankrun.diagnose.activity import LOCK_LIBRARIES
from rankrun.inrank.call_sites import FRAMEWORK, USER, is_standard_library, kind_of, package_of
from rankrun.protocol.watch_messages import WorkReport
from rankrun.watch import procfs
from rankrun.watch.loops import PollingLoop
from rankrun.watch.process import WatchedProcess, format_stack, only_assists
from rankrun.watch.source import SourceCache
from rankrun_preflight.guard import debug

_Stack = Sequence[Sequence[Any]]
_BUSY_SHARE = 0.1
# On a loaded host a busy thread mostly queues for a CPU. So may an idle one, but its turns are short.
_STARVED_SHARE = 0.5
_BUSY_TURN_SECONDS = 0.0005
_BUSY_BYTES_PER_SECOND = 4096
_MAX_TASKS = 64
# These report on a job, and go on doing so when it has stalled.
_MONITORING_PACKAGES = frozenset(
    "tqdm rich wandb tensorboard tensorboardX mlflow comet_ml neptune clearml aim sentry_sdk".split()
)
_MONITORING_PROGRAMS = ("wandb", "gpu_stats", "nvidia-smi", "rocm-smi", "tensorboard", "py-spy")
_WATCHDOG_THREADS = ("pt_nccl", "cuda")
_WAITS_FOR_THREADS = ("/threading.py", "/queue.py")
_WAITS_FOR_PROCESSES = ("/subprocess.py",)
_NETWORK_CODE = ("/socket.py", "/ssl.py")
_SYNCHRONIZES = re.compile(r"\.(item|cpu|tolist|synchronize|block_until_ready|device_get)\(")
_SYNCHRONIZING_FUNCTIONS = ("synchronize", "block_until_ready", "_value")
_SPINNING_PLATFORMS = ("cuda", "rocm")


@dataclass(frozen=True)
class ThreadActivity:
    """What one thread did in the `seconds` between two samples.

    A thread `leads` if its rank goes on only when it does. `loop` is the polling loop that it has stayed in.
    """

    seconds: float
    usage: procfs.Usage
    bytes_moved: int = 0
    leads: bool = False
    loop: PollingLoop | None = None

    @property
    def computes(self) -> bool:
        cpu, queued, turns = self.usage
        is_starved = cpu + queued >= _STARVED_SHARE * self.seconds and cpu >= _BUSY_TURN_SECONDS * turns
        return cpu >= _BUSY_SHARE * self.seconds or is_starved

    @property
    def is_work(self) -> bool:
        if self.loop and self.loop.only_waits:
            return self.bytes_moved > 0  # then it has left the loop in between
        if self.computes or self.bytes_moved >= _BUSY_BYTES_PER_SECOND * self.seconds:
            return True
        if self.loop:  # a loop that says what it waits for may well print that again and again
            return self.leads and self.bytes_moved > 0 and not self.loop.says_it_waits
        return self.leads


@dataclass
class _ThreadState:
    """A thread at its latest sample. `place` identifies the polling `loop` that it was last seen in."""

    usage: procfs.Usage
    bytes_moved: int
    loop: PollingLoop | None = None
    place: object = None


class WorkMeter:
    """Samples one node's process trees, every `interval` seconds of one pause between collectives."""

    def __init__(self, sources: SourceCache, interval: float) -> None:
        self.report = WorkReport()
        self._sampled_at = 0.0
        self._sources, self._interval = sources, interval
        self._threads: dict[int, _ThreadState] = {}
        self._waits_seen: dict[int, set[tuple[int, ...]]] = {}

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._sampled_at >= self._interval

    def sample(
        self, main_pids: Mapping[int, int], watched: Mapping[int, WatchedProcess], are_spawned: bool = False
    ) -> None:
        """Takes the process id of each running rank, and the processes with our hook by their id.

        If the ranks `are_spawned`, their launchers do not lead, since those may wake up only to check them.
        """
        now, earlier, self._threads = time.monotonic(), self._threads, {}
        # In a sample that comes early, one tick of a heartbeat would be a large share of the time.
        seconds = max(now - self._sampled_at, self._interval)
        has_worked = is_held = False
        for rank, main_pid in main_pids.items():
            family = procfs.family(main_pid)
            known = [watched[pid] for pid in family if pid in watched]
            launchers = _launchers_among(family, known) if are_spawned else set()
            known = [process for process in known if process.pid not in launchers]
            polls = any(earlier[each.pid].loop for each in known if each.pid in earlier)
            children_lead = not known or polls or any(map(_awaits_a_process, known))
            ignored = () if any(map(_awaits_a_tracker, known)) else _MONITORING_PROGRAMS
            for pid, threads in family.items():
                process = watched.get(pid)
                if not process and procfs.name(pid, pid).startswith(ignored):
                    continue
                is_held |= _is_held(pid, process)
                has_worked |= bool(process and self._device_has_advanced(process))
                for thread in threads:
                    activity = self._measure(pid, thread, earlier.get(thread), seconds)
                    if not activity or (pid in launchers and not activity.is_work):
                        continue
                    if self._is_work(pid, thread, process, activity, children_lead):
                        if not has_worked:
                            debug(f"rank {rank} works in thread {thread} of process {pid}: {activity}")
                        has_worked = True
        if self._sampled_at:
            self.report = WorkReport(now, now if has_worked else self.report.worked_at, is_held)
        self._sampled_at = now

    def _measure(
        self, pid: int, thread: int, earlier: _ThreadState | None, seconds: float
    ) -> ThreadActivity | None:
        """Returns what a thread has done since the previous sample, or None if it has not run."""
        usage = procfs.usage(pid, thread)
        if earlier and usage.cpu <= earlier.usage.cpu:
            self._threads[thread] = earlier
            return None
        earlier = earlier or _ThreadState(procfs.Usage(), 0)
        state = replace(earlier, usage=usage, bytes_moved=procfs.bytes_moved(pid, thread))
        self._threads[thread] = state
        if not self._sampled_at:
            return None
        return ThreadActivity(seconds, usage.since(earlier.usage), state.bytes_moved - earlier.bytes_moved)

    def _is_work(
        self,
        pid: int,
        thread: int,
        process: WatchedProcess | None,
        activity: ThreadActivity,
        children_lead: bool,
    ) -> bool:
        if process is None:
            return replace(activity, leads=children_lead and thread == pid).is_work
        if thread == process.hook_thread:
            return False
        if not process.has_answered:  # what we know of its threads is out of date
            return replace(activity, leads=thread == pid and not _naps_natively(process)).is_work
        return self._is_work_of_python(thread, process, activity)

    def _is_work_of_python(self, thread: int, process: WatchedProcess, activity: ThreadActivity) -> bool:
        """Judges a thread of a process whose stacks are known."""
        pid = process.pid
        if thread == pid and not process.is_watched and not _has_own_code(_since_the_fork(process.stack)):
            return replace(activity, leads=activity.bytes_moved > 0).is_work  # an idle worker polls its queue
        if thread == pid:
            if _spins(process) and awaits_device(process, self._sources):
                return False
            stack, leads = process.stack, not (process.waits_in_collective or _naps_natively(process))
        elif known := next((each for each in process.threads if each["id"] == thread), None):
            if _is_monitoring(stack := known["stack"]):
                return activity.is_work and _awaits_a_tracker(process)
            main_polls = pid in self._threads and self._threads[pid].loop is not None
            leads = (main_polls or _is_in(process.stack, _WAITS_FOR_THREADS)) and _has_own_code(stack)
        elif _spins(process) and process.last_sample.get("waits"):  # NCCL's proxy thread spins meanwhile
            return False
        else:
            return activity.is_work and not procfs.name(pid, thread).startswith(_WATCHDOG_THREADS)
        if not leads:
            return activity.is_work
        loop = self._loop_stayed_in(pid, thread, stack)
        # Another thread that prints in an endless loop is a heartbeat.
        return replace(activity, leads=thread == pid or loop is None, loop=loop).is_work

    def _loop_stayed_in(self, pid: int, thread: int, stack: _Stack) -> PollingLoop | None:
        state = self._threads[thread]
        earlier_loop, earlier_place = state.loop, state.place
        receives = _is_in(stack, _NETWORK_CODE) or procfs.system_call(pid, thread)[0] in ("network", "read")
        state.loop, place = (None, None) if receives else find_polling_loop(stack, self._sources)
        if state.loop is None:
            # One sample may catch a loop in the function that it polls with. An attempt that lasts long
            # enough to be caught may well succeed, as with a server that limits the rate of requests.
            return None if earlier_loop and earlier_loop.retries else earlier_loop
        state.place = place
        return state.loop if earlier_place in (None, place) else None

    def _device_has_advanced(self, process: WatchedProcess) -> bool:
        """Whether a device has finished some of the collectives that its host had queued."""
        seen, waits = self._waits_seen.setdefault(process.pid, set()), process.known_waits
        has_advanced = any(wait not in seen and wait[0] in {old[0] for old in seen} for wait in waits)
        seen |= waits
        return has_advanced


def _launchers_among(family: Iterable[int], known: Sequence[WatchedProcess]) -> set[int]:
    """Returns the processes that have joined no world, and have a descendant that has."""
    ranks = {process.pid for process in known if process.call_reader}
    descendants = {pid for rank in ranks for pid in procfs.family(rank)}
    return {pid for pid in family if pid not in descendants and not ranks.isdisjoint(procfs.family(pid))}


def find_polling_loop(stack: _Stack, sources: SourceCache) -> tuple[PollingLoop | None, object]:
    """Returns the innermost loop of a stack if it only polls, with the place that identifies it."""
    for depth, (file, line, _) in enumerate(stack):
        # The standard library's loops belong to a single wait, so the caller's loop is the one that tells.
        if is_standard_library(file) and not file.endswith(_WAITS_FOR_PROCESSES):
            continue
        if kind_of(file) != USER and any(library in file for library in LOCK_LIBRARIES):
            callers = [frame for frame in stack[depth:] if package_of(frame[0]) != package_of(file)]
            return PollingLoop(package_of(file), names_a_lock=True, says_it_waits=True), callers
        is_in_loop, loop = sources.loop_at(file, line)
        if is_in_loop or kind_of(file) == USER:
            return loop, (loop, stack[depth + 1 :])
    return None, None


def awaits_device(process: WatchedProcess, sources: SourceCache) -> bool:
    """Whether the main thread is blocked until a device has finished, in a collective or in other work."""
    if not (process.stack and process.has_answered and process.last_sample.get("blocked")):
        return False
    file, line, function = process.stack[0]
    if process.waits_in_collective or (kind_of(file) == FRAMEWORK and function in _SYNCHRONIZING_FUNCTIONS):
        return True
    return kind_of(file) != FRAMEWORK and bool(_SYNCHRONIZES.search(sources.excerpt(f"{file}:{line}").text))


def _spins(process: WatchedProcess) -> bool:
    """Whether the process uses a GPU, for which a thread waits at 100% of a core."""
    if process.last_sample.get("compiling"):  # then its CPU time is real, whatever the device does
        return False
    claims = process.call_reader.claims.values() if process.call_reader else ()
    return bool(process.last_sample.get("cuda")) or any(c.endpoint in _SPINNING_PLATFORMS for c in claims)


def _naps_natively(process: WatchedProcess) -> bool:
    """Whether the main thread wakes up only to sleep again, within one native call."""
    is_in_one_call = process.last_sample.get("blocked") or process.is_silent
    return bool(is_in_one_call) and procfs.system_call(process.pid, process.pid)[0] in ("sleep", "futex")


def _awaits_a_process(process: WatchedProcess) -> bool:
    call, file = procfs.system_call(process.pid, process.pid)
    return call == "child" or file == "a pipe" or _is_in(process.stack, _WAITS_FOR_PROCESSES)


def _awaits_a_tracker(process: WatchedProcess) -> bool:
    """Whether the main thread may be waiting for an experiment tracker, as for its last uploads."""
    innermost = next((file for file, _, _ in process.stack if not is_standard_library(file)), "")
    return package_of(innermost) in _MONITORING_PACKAGES or _is_exiting(process.stack)


def _is_exiting(stack: _Stack) -> bool:
    return any(function == "_shutdown" for _, _, function in stack[-1:])


def _is_held(pid: int, process: WatchedProcess | None) -> bool:
    """Whether a person holds a process up: with a debugger, or by not reading the job's output."""
    if process and process.is_watched and procfs.system_call(pid, pid)[0] == "output":
        return True
    return procfs.state(pid) == "t" or bool(process and process.is_debugged)


def _is_in(stack: _Stack, files: tuple[str, ...]) -> bool:
    """Whether the standard library's frames at the top of a stack include one of these files."""
    for file, _, _ in stack:
        if not is_standard_library(file):
            break
        if file.endswith(files):
            return True
    return False


def _has_own_code(stack: _Stack) -> bool:
    return any(kind_of(file) != FRAMEWORK for file, _, _ in stack)


def _is_monitoring(stack: _Stack) -> bool:
    """Whether a monitoring library started a thread. A progress bar in the user's own thread is no sign."""
    outermost = next((file for file, _, _ in reversed(stack) if not is_standard_library(file)), "")
    return package_of(outermost) in _MONITORING_PACKAGES


# The threads and processes of each rank, for a finding or a status view.


def list_tasks(
    main_pids: Mapping[int, int],
    watched: Mapping[int, WatchedProcess],
    sources: SourceCache,
    redact: Callable[[str], str],
) -> tuple[Task, ...]:
    """Returns the ranks' tasks that are not plainly idle. Ranks share the tasks that are alike."""
    ranks = set(main_pids.values())
    found = (
        (rank, task)
        for rank, pid in main_pids.items()
        for task in _tasks_of_rank(pid, ranks, watched, sources)
    )
    return _merged(found, redact)


def list_last_seen_tasks(
    processes: Iterable[tuple[int, WatchedProcess]], redact: Callable[[str], str]
) -> tuple[Task, ...]:
    """Returns the other threads and the workers of ranks that may be dead, from their last answers alone."""
    found = []
    for rank, process in processes:
        if not process.is_watched and _has_own_code(stack := _since_the_fork(process.stack)):
            found.append((rank, Task(_role_of_child(stack), stack=format_stack(stack))))
        for thread in _notable_threads(process.stack, process.threads):
            found.append((rank, Task("thread", thread["name"], format_stack(thread["stack"]))))
    return _merged(found, redact)


def _merged(tasks: Iterable[tuple[int, Task]], redact: Callable[[str], str]) -> tuple[Task, ...]:
    merged: dict[Task, dict[int, None]] = {}
    for rank, task in tasks:
        merged.setdefault(replace(task, name=redact(task.name), file=redact(task.file)), {})[rank] = None
    mains = [task for task in merged if task.role == "main"]
    others = [task for task in merged if task.role != "main"][:_MAX_TASKS]
    return tuple(replace(task, ranks=tuple(merged[task])) for task in (*mains, *others))


def _tasks_of_rank(
    main_pid: int, ranks: set[int], watched: Mapping[int, WatchedProcess], sources: SourceCache
) -> Iterator[Task]:
    """Leaves out the other `ranks` that this one has started, and their processes."""
    family = procfs.family(main_pid)
    of_others = {pid for other in ranks & family.keys() - {main_pid} for pid in procfs.family(other)}
    pids = [pid for pid in family if pid not in of_others and procfs.state(pid) not in ("", "Z")]
    known = [watched[pid] for pid in pids if pid in watched]
    programs = [pid for pid in pids if pid not in watched and not _is_background(pid)]
    mains = [p.pid for p in known if p.call_reader] or [p.pid for p in known if p.is_watched] or programs[:1]
    for pid in programs:
        yield _task(pid, pid, "main" if pid in mains else "process", procfs.name(pid, pid), (), sources)
    for process in known:
        pid = process.pid
        for task in tasks_of_process(pid, pid in mains, process.stack, process.threads, sources):
            yield replace(task, awaits_device=task.role == "main" and awaits_device(process, sources))


def tasks_of_process(
    pid: int, is_main: bool, main_stack: _Stack, threads: Iterable[dict[str, Any]], sources: SourceCache
) -> Iterator[Task]:
    """Yields the tasks of one Python process that are not plainly idle, given the stacks of its threads."""
    stack = _since_the_fork(main_stack)
    task = _task(pid, pid, "main" if is_main else _role_of_child(stack), "", stack, sources)
    if is_main or task.stopped_pid or _has_own_code(stack):
        yield task
    for thread in _notable_threads(main_stack, threads):
        task = _task(pid, thread["id"], "thread", thread["name"], thread["stack"], sources)
        yield replace(task, is_daemon=thread["daemon"], stopped_pid=0)


def _role_of_child(stack: _Stack) -> TaskRole:
    return "worker" if any(file.endswith("/data/_utils/worker.py") for file, _, _ in stack) else "process"


def _notable_threads(main_stack: _Stack, threads: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields the threads that run code of the user or a library, and those that an exiting rank waits for."""
    is_exiting = _is_exiting(main_stack)
    for thread in threads:
        stack = thread["stack"]
        if (_has_own_code(stack) and not _is_monitoring(stack)) or (is_exiting and not thread["daemon"]):
            yield thread


def _task(pid: int, thread: int, role: TaskRole, name: str, stack: _Stack, sources: SourceCache) -> Task:
    call, file = procfs.system_call(pid, thread)
    polling_calls: tuple[SystemCall, ...] = ("sleep", "")
    loop = find_polling_loop(stack, sources)[0] if call in polling_calls else None
    return Task(
        role,
        name,
        format_stack(stack),
        call,
        file,
        polls="" if loop is None else "lock" if loop.names_a_lock else "condition",
        stopped_pid=pid if procfs.state(pid) == "T" else 0,
    )


def _since_the_fork(stack: _Stack) -> _Stack:
    """Drops the frames that a forked process has inherited from its parent."""
    starts = (n for n, frame in enumerate(stack) if frame[0].endswith("/multiprocessing/process.py"))
    return stack[: next((n for n in starts if stack[n][2] == "_bootstrap"), len(stack))]


def _is_background(pid: int) -> bool:
    if procfs.state(pid) == "T":
        return False
    name = procfs.name(pid, pid)
    has_children = len(procfs.family(pid)) > 1
    return name.startswith(_MONITORING_PROGRAMS) or only_assists(name, procfs.command_line(pid), has_children)
