"""Starts the rehearsed ranks, holds them to the limits of time and memory, and collects their journals."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import psutil

from rankrun.core.flags import variables_for
from rankrun.core.interpreter import argv_for
from rankrun.core.report import signal_name
from rankrun.inrank.call_sites import OWN, kind_of
from rankrun.rehearsal.request import MAX_CAST, MAX_STAGES, Request
from rankrun.rehearsal.role import STOP_SIGNAL, Role
from rankrun.rehearsal.trace import Trace
from rankrun_preflight.memory.device import GIB

# Says how far a rehearsal has come.

Progress = Callable[[float, list[Trace]], None]

LINE_SECONDS = 10


def told_to(say: Callable[[str], None], every: float = LINE_SECONDS) -> Progress:
    told = 0.0

    def show(seconds: float, traces: list[Trace]) -> None:
        nonlocal told
        if seconds >= told + every:
            told, first = seconds, traces[0]
            steps = f"{first.steps} step{'s' * (first.steps != 1)}"
            say(f"rehearsing for {seconds:.0f} s: {steps} and {first.collectives} collectives on rank 0")

    return show


_POLL_SECONDS = 0.05
_WEIGHING_SECONDS = 0.25
_GRACE_SECONDS = 2
_OUTPUT_BYTES = 16 << 10
_FRAME = re.compile(r'File "(.*)", line (\d+)')


@dataclass(frozen=True)
class Performance:
    """`left_out` are ranks with other parts, for which there was no room. `output` is each rank's last."""

    traces: list[Trace]
    left_out: frozenset[int]
    output: dict[int, str]
    seconds: float
    most_bytes: int

    @property
    def first_to_stop(self) -> Trace | None:
        """Of those that did not finish. Its peers may have stopped only for want of it."""
        stopped = [each for each in self.traces if not each.finished]
        return min(stopped, key=lambda each: each.ended_at, default=None)


def perform(request: Request, progress: Progress, cancelled: threading.Event | None = None) -> Performance:
    with tempfile.TemporaryDirectory(prefix="rankrun-rehearsal-", ignore_cleanup_errors=True) as folder:
        company = _Company(request, os.path.realpath(folder))
        try:
            return company.run(progress, cancelled or threading.Event())
        finally:
            company.dismiss()


class _Company:
    """The rehearsed ranks. It grows when one of them asks for a peer."""

    def __init__(self, request: Request, folder: str) -> None:
        self._request, self._folder = request, folder
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._traces: dict[int, Trace] = {}
        self._left_out: set[int] = set()
        self._most_bytes, self._weighed_at = 0, 0.0

    def run(self, progress: Progress, cancelled: threading.Event) -> Performance:
        start = time.monotonic()
        for rank in self._request.cast():
            self._start(rank)
        while self._follow() and not cancelled.wait(_POLL_SECONDS):
            progress(time.monotonic() - start, list(self._traces.values()))
            if limit := self._limit_reached(time.monotonic() - start):
                self._stop(limit)
        traces = [self._traces[rank] for rank in sorted(self._traces)]
        output = {rank: _tail(self._output_of(rank)) for rank in self._traces}
        return Performance(
            traces, frozenset(self._left_out), output, time.monotonic() - start, self._most_bytes
        )

    def dismiss(self) -> None:
        """No rank has been reaped yet, so its group's number is still its own."""
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, rank: int) -> None:
        request, role = self._request, self._role(rank)
        command = request.command
        words = (json.dumps(asdict(role)), command.kind, command.target or "", *command.arguments)
        with open(self._output_of(rank), "ab") as output:
            self._processes[rank] = subprocess.Popen(
                argv_for(command.python, "rankrun.rehearsal.worker.main", *words),
                env={**request.environment, **_variables(role), **variables_for(request.flags, rank)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._traces[rank] = Trace(rank, role.journal_of(rank))

    def _role(self, rank: int) -> Role:
        request, device = self._request, self._request.device
        return Role(
            rank=rank,
            world_size=request.world_size,
            ranks_per_host=request.ranks_per_host,
            cores=request.cores,
            device=request.device_name,
            chip=device.name,
            kind=device.kind,
            usable_bytes=device.usable_bytes,
            steps=request.limits.steps,
            allows_network=request.limits.allows_network,
            folder=self._folder,
        )

    def _follow(self) -> bool:
        """Whether any rank is still running."""
        for rank, trace in list(self._traces.items()):
            death = _death_of(self._processes[rank].pid)
            trace.read()
            if death and not trace.has_ended:
                trace.append("end", reason=death, site=[])
                trace.read()
            for kind, room in (("stage", MAX_STAGES + 1), ("wants", MAX_CAST)):
                for wanted in map(int, trace.of(kind)):
                    self._cast(wanted, room)
        running = self._running()
        # When all wait for each other, the last of them goes on without an answer.
        if running and all(map(self._waits_in_vain, running)) and (awaited := running[-1].waits_for):
            self._traces[awaited[0]].append("nothing", key=awaited[1])
        return bool(running)

    def _running(self) -> list[Trace]:
        return [each for each in self._traces.values() if not each.has_ended]

    def _waits_in_vain(self, trace: Trace) -> bool:
        """A rank that has its answer may not have run since."""
        rank, key = trace.waits_for or (None, "")
        peer = None if rank is None else self._traces.get(rank)
        return peer is not None and not peer.has_ended and key not in peer.keys

    def _cast(self, rank: int, room: int) -> None:
        if rank in self._traces or rank in self._left_out:
            return
        if len(self._traces) < room and 0 <= rank < self._request.world_size:
            self._start(rank)
        else:
            self._left_out.add(rank)
            Trace(rank, self._role(rank).journal_of(rank)).append("end", reason="is not rehearsed", site=[])

    def _limit_reached(self, seconds: float) -> str:
        limits = self._request.limits
        if seconds > limits.seconds:
            return f"was stopped at the limit of {limits.seconds:g} s (--rehearsal-seconds)"
        if seconds > self._weighed_at + _WEIGHING_SECONDS:
            held = sum(_private_bytes(each.pid) for each in self._processes.values())
            self._weighed_at, self._most_bytes = seconds, max(self._most_bytes, held)
            if held > limits.gib * GIB:
                return f"was stopped at the limit of {limits.gib:g} GiB of RAM (--rehearsal-ram)"
        return ""

    def _stop(self, limit: str) -> None:
        """Each gets a moment to say where it is."""
        running = self._running()
        pids = [self._processes[trace.rank].pid for trace in running]
        for pid in pids:
            os.kill(pid, STOP_SIGNAL)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and not all(map(_death_of, pids)):
            time.sleep(_POLL_SECONDS)
        for trace in running:
            trace.read()
            trace.has_ended, trace.reason, trace.ended_at = True, limit, deadline
            trace.site = trace.site or _own_lines(self._role(trace.rank).last_stack)

    def _output_of(self, rank: int) -> str:
        return os.path.join(self._folder, f"{rank}.output")


def _variables(role: Role) -> dict[str, str]:
    """Those of a launch. A real GPU stays out of reach."""
    hosts = -(-role.world_size // role.ranks_per_host)
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), role.rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), role.world_size),
        "LOCAL_RANK": role.local_rank,
        "LOCAL_WORLD_SIZE": role.ranks_per_host,
        "GROUP_RANK": role.rank // role.ranks_per_host,
        "GROUP_WORLD_SIZE": hosts,
        "MASTER_PORT": 29500,
        "OMP_NUM_THREADS": 1,
        "PYTHONHASHSEED": 0,  # at a launch too, all ranks have one seed
        "PYTHONUNBUFFERED": 1,
        "RANKRUN_REHEARSAL": 1,
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    texts = {
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RUN_ID": "rehearsal",
        "CUDA_VISIBLE_DEVICES": "",
        "RANKRUN_START": "cold: this is a rehearsal",
    }
    return {name: str(number) for name, number in numbers.items()} | texts


def _death_of(pid: int) -> str:
    """Empty while it runs. It is left unreaped."""
    if (status := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is None:
        return ""
    if status.si_code == os.CLD_EXITED:
        return f"exited with {status.si_status} before the script's end"
    return f"was killed by {signal_name(status.si_status)}"


def _private_bytes(pid: int) -> int:
    """Of a rank and its children, without the libraries and files that they have mapped."""
    held = 0
    with contextlib.suppress(psutil.Error):
        for process in [rank := psutil.Process(pid), *rank.children(recursive=True)]:
            memory = process.memory_info()
            held += memory.rss - memory.shared
    return held


def _own_lines(stack: str) -> tuple[str, ...]:
    """faulthandler lists the main thread last."""
    main_thread = _tail(stack).rpartition("(most recent call first)")[2] if os.path.exists(stack) else ""
    return tuple(f"{file}:{line}" for file, line in _FRAME.findall(main_thread) if kind_of(file) == OWN)


def _tail(path: str) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _OUTPUT_BYTES))
        return file.read().decode(errors="replace")
