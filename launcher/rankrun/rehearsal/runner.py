"""Starts a worker for each sampled rank, enforces the time and RAM limits, and collects the traces."""

import contextlib
import json
import os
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
from rankrun.core.tracebacks import parse_frames
from rankrun.inrank.call_sites import is_user_file
from rankrun.rehearsal.request import MAX_PIPELINE_STAGES, MAX_SAMPLED_RANKS, Request
from rankrun.rehearsal.trace import Trace
from rankrun.rehearsal.worker_config import STOP_SIGNAL, WorkerConfig
from rankrun_preflight.memory import GIB

_POLL_SECONDS = 0.05
_RAM_POLL_SECONDS = 0.25
_GRACE_SECONDS = 2
_PROGRESS_SECONDS = 10
_OUTPUT_BYTES = 16 << 10
# The events by which a worker asks for another rank, and how many ranks may run as a result of each.
_RANK_LIMITS = {"pipeline-stage": MAX_PIPELINE_STAGES + 1, "rank-request": MAX_SAMPLED_RANKS}

# Called with the elapsed seconds and the traces so far.
Progress = Callable[[float, list[Trace]], None]


@dataclass(frozen=True)
class Rehearsal:
    """A finished rehearsal.

    `left_out` holds the ranks that a worker asked for after the limit on sampled ranks was reached. `output`
    is the end of each rank's stdout and stderr.
    """

    traces: list[Trace]
    left_out: frozenset[int]
    output: dict[int, str]
    seconds: float
    peak_ram: int

    @property
    def first_to_stop(self) -> Trace | None:
        """The first rank that ended early. The others may have stopped only because it did."""
        stopped = [each for each in self.traces if not each.finished]
        return min(stopped, key=lambda each: each.ended_at, default=None)


def run_rehearsal(
    request: Request, progress: Progress, cancelled: threading.Event | None = None
) -> Rehearsal:
    """Runs the sampled ranks until they end, reach a limit or are cancelled. No worker outlives the call."""
    with tempfile.TemporaryDirectory(prefix="rankrun-rehearsal-", ignore_cleanup_errors=True) as directory:
        pool = _WorkerPool(request, os.path.realpath(directory))
        try:
            return pool.run(progress, cancelled or threading.Event())
        finally:
            pool.kill_all()


def progress_reporter(say: Callable[[str], None], every: float = _PROGRESS_SECONDS) -> Progress:
    """A progress callback that passes one line to `say`, at most once in `every` seconds."""
    last_shown = 0.0

    def show(seconds: float, traces: list[Trace]) -> None:
        nonlocal last_shown
        if seconds >= last_shown + every:
            last_shown, first = seconds, traces[0]
            steps = "1 step" if first.steps == 1 else f"{first.steps} steps"
            say(f"rehearsing for {seconds:.0f} s: {steps} and {first.collectives} collectives on rank 0")

    return show


class _WorkerPool:
    """The worker processes. A worker can ask for another rank to be added."""

    def __init__(self, request: Request, directory: str) -> None:
        self._request, self._directory = request, directory
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._traces: dict[int, Trace] = {}
        self._left_out: set[int] = set()
        self._peak_ram, self._ram_polled_at = 0, 0.0

    def run(self, progress: Progress, cancelled: threading.Event) -> Rehearsal:
        start = time.monotonic()
        for rank in self._request.sampled_ranks():
            self._start(rank)
        while self._poll() and not cancelled.wait(_POLL_SECONDS):
            progress(time.monotonic() - start, list(self._traces.values()))
            if limit := self._limit_reached(time.monotonic() - start):
                self._stop(limit)
        traces = [self._traces[rank] for rank in sorted(self._traces)]
        output = {rank: _tail(self._output_path(rank)) for rank in self._traces}
        return Rehearsal(traces, frozenset(self._left_out), output, time.monotonic() - start, self._peak_ram)

    def kill_all(self) -> None:
        """Kills each worker's process group. No worker was reaped yet, so no group id has been reused."""
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError):  # the group is already gone
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, rank: int) -> None:
        request, config = self._request, self._config_for(rank)
        command = request.command
        arguments = (json.dumps(asdict(config)), command.kind, command.target or "", *command.arguments)
        with open(self._output_path(rank), "ab") as output:
            self._processes[rank] = subprocess.Popen(
                argv_for(command.python, "rankrun.rehearsal.worker.main", *arguments),
                env={
                    **request.environment,
                    **_rank_environment(config),
                    **variables_for(request.flags, rank),
                },
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._traces[rank] = Trace(rank, config.trace_path(rank))

    def _config_for(self, rank: int) -> WorkerConfig:
        request, device = self._request, self._request.device
        return WorkerConfig(
            rank=rank,
            world_size=request.world_size,
            ranks_per_host=request.ranks_per_host,
            device_count=request.device_count,
            device=request.device_name,
            chip=device.name,
            kind=device.kind,
            usable_bytes=device.usable_bytes,
            steps=request.limits.steps,
            allows_network=request.limits.allows_network,
            directory=self._directory,
        )

    def _poll(self) -> bool:
        """Reads new events and starts the ranks that they ask for. Returns whether any rank still runs."""
        for rank, trace in list(self._traces.items()):
            exit_reason = _exit_reason(self._processes[rank].pid)
            trace.read()
            if exit_reason and not trace.has_ended:
                trace.append("end", reason=exit_reason, site=[])
                trace.read()
            for kind, max_ranks in _RANK_LIMITS.items():
                for wanted in map(int, trace.messages_of(kind)):
                    self._add_rank(wanted, max_ranks)
        running = self._running()
        # If all ranks wait for each other, the last one is released without an answer.
        if running and all(map(self._is_blocked_on_peer, running)) and (awaited := running[-1].waits_for):
            self._traces[awaited[0]].append("no-answer", key=awaited[1])
        return bool(running)

    def _running(self) -> list[Trace]:
        return [each for each in self._traces.values() if not each.has_ended]

    def _is_blocked_on_peer(self, trace: Trace) -> bool:
        """Whether the event that a rank waits for is still missing. It may have come in the meantime."""
        rank, key = trace.waits_for or (None, "")
        peer = None if rank is None else self._traces.get(rank)
        return peer is not None and not peer.has_ended and key not in peer.keys

    def _add_rank(self, rank: int, max_ranks: int) -> None:
        if rank in self._traces or rank in self._left_out:
            return
        if len(self._traces) < max_ranks and 0 <= rank < self._request.world_size:
            self._start(rank)
        else:
            self._left_out.add(rank)
            trace = Trace(rank, self._config_for(rank).trace_path(rank))
            trace.append("end", reason="is not rehearsed", site=[])

    def _limit_reached(self, seconds: float) -> str:
        limits = self._request.limits
        if seconds > limits.seconds:
            return f"was stopped at the limit of {limits.seconds:g} s (--rehearsal-seconds)"
        if seconds > self._ram_polled_at + _RAM_POLL_SECONDS:
            held = sum(_private_bytes(each.pid) for each in self._processes.values())
            self._ram_polled_at, self._peak_ram = seconds, max(self._peak_ram, held)
            if held > limits.gib * GIB:
                return f"was stopped at the limit of {limits.gib:g} GiB of RAM (--rehearsal-ram)"
        return ""

    def _stop(self, limit: str) -> None:
        """Stops the running workers, and gives each a moment to record its current line."""
        running = self._running()
        pids = [self._processes[trace.rank].pid for trace in running]
        for pid in pids:
            os.kill(pid, STOP_SIGNAL)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and not all(map(_exit_reason, pids)):
            time.sleep(_POLL_SECONDS)
        for trace in running:
            trace.read()
            trace.has_ended, trace.reason, trace.ended_at = True, limit, deadline
            trace.site = trace.site or _user_sites(self._config_for(trace.rank).stack_path)

    def _output_path(self, rank: int) -> str:
        return os.path.join(self._directory, f"{rank}.output")


def _rank_environment(config: WorkerConfig) -> dict[str, str]:
    """The environment variables that a launch would set. Real GPUs are hidden."""
    hosts = -(-config.world_size // config.ranks_per_host)
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), config.rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), config.world_size),
        "LOCAL_RANK": config.local_rank,
        "LOCAL_WORLD_SIZE": config.ranks_per_host,
        "GROUP_RANK": config.rank // config.ranks_per_host,
        "GROUP_WORLD_SIZE": hosts,
        "MASTER_PORT": 29500,
        "OMP_NUM_THREADS": 1,
        "PYTHONHASHSEED": 0,  # a launch also gives all ranks the same seed
        "PYTHONUNBUFFERED": 1,
        "RANKRUN_REHEARSAL": 1,
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    texts = {
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RUN_ID": "rehearsal",
        "RANKRUN_JOB_ID": "rehearsal",
        "CUDA_VISIBLE_DEVICES": "",
        "RANKRUN_START": "cold: this is a rehearsal",
    }
    return {name: str(number) for name, number in numbers.items()} | texts


def _exit_reason(pid: int) -> str:
    """How a process ended, or empty while it runs. The process is not reaped."""
    if (status := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is None:
        return ""
    if status.si_code == os.CLD_EXITED:
        return f"exited with {status.si_status} before the end of the script"
    return f"was killed by {signal_name(status.si_status)}"


def _private_bytes(pid: int) -> int:
    """The RAM used by a worker and its children, without mapped libraries and files."""
    held = 0
    with contextlib.suppress(psutil.Error):  # a process may exit while it is measured
        for process in [rank := psutil.Process(pid), *rank.children(recursive=True)]:
            memory = process.memory_info()
            held += memory.rss - memory.shared
    return held


def _user_sites(stack: str) -> tuple[str, ...]:
    """The user's lines in the main thread's stack, which faulthandler dumps last."""
    main_thread = _tail(stack).rpartition("(most recent call first)")[2] if os.path.exists(stack) else ""
    return tuple(f"{each.file}:{each.line}" for each in parse_frames(main_thread) if is_user_file(each.file))


def _tail(path: str) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _OUTPUT_BYTES))
        return file.read().decode(errors="replace")
