"""Samples a job's ranks for a few seconds, to see where each is, whether it moves, and whether it waits."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from rankrun.attach import pyspy
from rankrun.attach.jobs import HostProcess, Job
from rankrun.attach.pyspy import Dump, UnreadableError
from rankrun.core.snapshots import SourceExcerpt, Task
from rankrun.diagnose.stall import follow
from rankrun.inrank.call_sites import FRAMEWORK, is_standard_library, is_user_file, kind_of
from rankrun.watch import procfs
from rankrun.watch.source import SourceCache
from rankrun.watch.work import ThreadActivity, find_polling_loop, tasks_of_process

_SAMPLES = 5
_READERS = 8
# One wake-up may be a signal or a timeout.
_WAKE_UPS_OF_WORK = 2
# The files whose public functions are collectives, or other waits for the ranks.
_COLLECTIVE_FILES = (
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/_functional_collectives.py",
    "/deepspeed/comm/torch.py",
    "/jax/_src/distributed.py",
    "/jax/experimental/multihost_utils.py",
)
# Where a thread blocks when native code or a device runs the collective, and what to call that. These match
# the innermost "file:function". A thread that computes on the CPU there is not waiting.
_INDIRECT_WAITS = (
    (re.compile(r"/torch/autograd/.*backward$"), "backward()"),
    (
        re.compile(r"/torch/nn/parallel/distributed\.py|/torch/distributed/utils\.py"),
        "DistributedDataParallel",
    ),
    (re.compile(r"/torch/.*:synchronize$"), "synchronize()"),
    (re.compile(r"/jax/_src/(array|api|pjit|dispatch|interpreters/pxla)\.py"), "a JAX computation"),
)
# A native function has no frame, so it is recognised in the line that calls it.
_NATIVE_COLLECTIVE = re.compile(r"\.(barrier|all_?reduce|all_?gather|alltoall|bcast)\(", re.IGNORECASE)
_NATIVE_WAIT = re.compile(r"\.(wait|block_until_ready)\(")
_READS_FROM_GPU = re.compile(r"\.(item|cpu|tolist|cuda|to)\(")
_GPU_FILES = ("/dev/nvidia", "/dev/kfd")


@dataclass(frozen=True)
class Observation:
    """What the samples show of one rank.

    `tasks` begins with its main thread, and is empty if it was never read, for which `error` has the reason.
    `waits_in` names the collective that it never left. `state` is the letter that `ps` shows, or "" once the
    process is gone.
    """

    pid: int
    state: str
    tasks: tuple[Task, ...] = ()
    is_working: bool = False
    waits_in: str = ""
    error: str = ""

    @property
    def has_exited(self) -> bool:
        return self.state in ("", "Z")

    @property
    def is_stopped(self) -> bool:
        return self.state in ("T", "t")


@dataclass
class _Samples:
    """The dumps of one process so far, and the latest failure to take one."""

    process: HostProcess
    dumps: list[Dump] = field(default_factory=list)
    error: UnreadableError | None = None


class Sampler:
    """Samples one job. Afterwards, `excerpts` has the source of the user's lines in its stacks."""

    def __init__(self, job: Job, py_spy: str) -> None:
        self.excerpts: dict[str, SourceExcerpt] = {}
        self._job, self._py_spy, self._sources = job, py_spy, SourceCache(job.redact)
        self._started = time.monotonic()
        self._ranks = [_Samples(rank) for rank in job.ranks]
        self._counters = {
            thread: (procfs.usage(pid, thread), procfs.bytes_moved(pid, thread))
            for rank in job.ranks
            for pid, threads in procfs.family(rank.pid).items()
            for thread in threads
        }

    @property
    def last_dumps(self) -> list[Dump]:
        return [each.dumps[-1] if each.dumps else Dump([]) for each in self._ranks]

    def observe(self, seconds: float) -> list[Observation]:
        """Returns an observation for each of the job's ranks, in their order."""
        with ThreadPoolExecutor(_READERS) as pool:
            for sample in range(_SAMPLES):
                time.sleep(max(0.0, self._started + seconds * sample / (_SAMPLES - 1) - time.monotonic()))
                if not any(list(pool.map(self._sample, self._ranks))):
                    break
            return list(pool.map(self._observation, self._ranks))

    def dump_of(self, process: HostProcess) -> Dump:
        """Returns the stacks of a process that is not a rank, or none if it cannot be read."""
        with contextlib.suppress(UnreadableError):
            if process.is_python:
                return pyspy.dump(self._py_spy, process.pid)
        return Dump([])

    def _sample(self, rank: _Samples) -> bool:
        """Takes one more dump, and returns whether it is worth trying again."""
        if rank.error and not rank.error.may_pass:
            return False
        try:
            rank.dumps.append(pyspy.dump(self._py_spy, rank.process.pid))
        except UnreadableError as error:
            rank.error = error
            return error.may_pass
        return True

    def _observation(self, rank: _Samples) -> Observation:
        pid = rank.process.pid
        seen = Observation(pid, procfs.state(pid))
        if seen.has_exited:
            return seen
        if not rank.dumps:
            return replace(seen, error=self._job.redact(str(rank.error)))
        main, last = self._activity(pid, pid), rank.dumps[-1]
        waits_in = self._wait_in(pid, last.stack, main.computes)
        is_working = not seen.is_stopped and main.usage.cpu > 0 and self._works(rank, main, waits_in)
        tasks = list(tasks_of_process(pid, True, last.stack, last.threads, self._sources))
        if is_working or waits_in or seen.is_stopped:
            tasks = tasks[:1]
        else:
            children = list(self._children_of(rank.process))
            tasks += [task for child in children for task in self._tasks_of_child(child)]
            others = [(c.pid, c.pid) for c in children] + [(pid, each["id"]) for each in last.threads]
            awaits_them = follow(0, tasks[0], tasks).through is not None
            is_working = awaits_them and any(self._activity(*each).computes for each in others)
        tasks = [replace(t, name=self._job.redact(t.name), file=self._job.redact(t.file)) for t in tasks]
        for frame in (frame for task in tasks for frame in task.stack if is_user_file(frame)):
            site = frame.rpartition(":")[0]
            self.excerpts[site] = self._excerpt(pid, site)
        is_waiting = not (is_working or seen.is_stopped)
        return replace(
            seen, tasks=tuple(tasks), is_working=is_working, waits_in=waits_in if is_waiting else ""
        )

    def _activity(self, pid: int, thread: int) -> ThreadActivity:
        """Returns what a thread has done since the sampling began."""
        usage, bytes_moved = self._counters.get(thread, (procfs.Usage(), 0))
        seconds, used = time.monotonic() - self._started, procfs.usage(pid, thread).since(usage)
        return ThreadActivity(seconds, used, procfs.bytes_moved(pid, thread) - bytes_moved)

    def _works(self, rank: _Samples, main: ThreadActivity, waits_in: str) -> bool:
        """Whether a main thread that has run at all got anywhere."""
        pid, stacks = rank.process.pid, [each.stack for each in rank.dumps]
        loops = [find_polling_loop(stack, self._sources)[0] for stack in stacks]
        if not waits_in and all(loop and loop == loops[0] for loop in loops):
            return False
        places = {tuple(tuple(f) for f in stack if not is_standard_library(f[0])) for stack in stacks}
        if len(places) > 1 or len({each.fingerprint for each in rank.dumps} - {None}) > 1:
            return True
        # All samples of a loop may find it in its slowest call, so what counts is whether that call returned.
        has_woken = main.usage.turns >= _WAKE_UPS_OF_WORK
        if waits_in:  # gloo and XLA sleep until a call ends, while NCCL, MPI and a rendezvous poll
            return has_woken and not main.computes and procfs.system_call(pid, pid)[0] == "futex"
        if stacks[-1] and is_standard_library(stacks[-1][0][0]):  # its waits wake up to check a timeout
            return main.computes or main.bytes_moved > 0
        return main.computes or has_woken

    def _wait_in(self, pid: int, stack: Sequence[Sequence[Any]], computes: bool) -> str:
        """Names the call in which a stack waits for other ranks, if it does."""
        if not stack:
            return ""
        depth = sum(1 for _ in itertools.takewhile(lambda frame: kind_of(frame[0]) == FRAMEWORK, stack))
        called = [function for file, _, function in stack[: depth + 1] if file.endswith(_COLLECTIVE_FILES)]
        if called:
            return str(next((name for name in reversed(called) if not name.startswith("_")), called[-1]))
        # rankrun's own wrappers may be innermost.
        file, line, function = next((f for f in stack if "/rankrun/inrank/" not in f[0]), stack[0])
        text = self._excerpt(pid, f"{file}:{line}").text if kind_of(file) != FRAMEWORK else ""
        if call := _NATIVE_COLLECTIVE.search(text):
            return call[1]
        has_a_gpu = any(path.startswith(_GPU_FILES) for path in _open_files(pid))
        if computes and not has_a_gpu:
            return ""
        if call := _NATIVE_WAIT.search(text) or (_READS_FROM_GPU.search(text) if has_a_gpu else None):
            return f"{call[1]}()"
        return next((name for sign, name in _INDIRECT_WAITS if sign.search(f"{file}:{function}")), "")

    def _children_of(self, parent: HostProcess) -> Iterator[HostProcess]:
        """Yields the descendants that work for a rank."""
        for child in parent.children:
            if not (child.is_helper or child in self._job.ranks or procfs.state(child.pid) in ("", "Z")):
                yield child
                yield from self._children_of(child)

    def _tasks_of_child(self, child: HostProcess) -> Iterator[Task]:
        if (dump := self.dump_of(child)).stack:
            yield from tasks_of_process(child.pid, False, dump.stack, dump.threads, self._sources)
        else:
            yield Task("process", child.name, (), *procfs.system_call(child.pid, child.pid))

    def _excerpt(self, pid: int, site: str) -> SourceExcerpt:
        """Reads a line as the process sees it, since it may be in a container or another directory."""
        return self._sources.excerpt(f"/proc/{pid}/{'root' if site.startswith('/') else 'cwd/'}{site}")


def _open_files(pid: int) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        yield from (os.path.realpath(entry.path) for entry in entries)
