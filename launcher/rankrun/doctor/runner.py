"""Runs the doctor's commands in an isolated environment, with a timeout, and leaves nothing behind."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from rankrun.runtimes.environment import without_rank_variables
from rankrun_preflight.guard import DEBUG_VARIABLE, debug

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_POLL_SECONDS = 0.02
_STOP_SECONDS = 10

# The doctor's launches get the user's environment, without the variables that would redirect them.
_DROPPED_PREFIXES = (
    # Options, and variables from which rankrun or JAX would conclude that it is part of a cluster job.
    *("RANKRUN_", "PET_", "SLURM_", "OMPI_", "KUBERNETES_SERVICE_", "JOB_COMPLETION_INDEX"),
    *("JAX_COORDINATOR_", "NCCL_COMM_ID", "NCCL_HOSTID"),
    # These name files, which would be left behind.
    *("NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE", "JAX_COMPILATION_CACHE_DIR"),
    *("TORCH_NCCL_DEBUG_INFO_", "TORCH_FR_DUMP_"),
    # Another allocator may fill the GPU before it gives up, and may not record its peak.
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("XLA_PYTHON_CLIENT_", "TF_GPU_ALLOCATOR", "TF_FORCE_UNIFIED_MEMORY"),
)
_OVERRIDES = {
    # Traffic stays on loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "TPU_SKIP_MDS_QUERY": "1",
    # Ranks with different host ids would otherwise look for NVLink between their hosts.
    "NCCL_MNNVL_ENABLE": "0",
    # All NCCL jobs on a host share this service's port.
    "NCCL_RAS_ENABLE": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}

# A command line and its environment.
Command = tuple[Sequence[str], Mapping[str, str]]


class Interrupted(BaseException):
    """Raised after a signal has stopped the doctor. It is not an `Exception`, so `Guard` lets it pass."""

    def __init__(self, signum: int) -> None:
        self.signum = signum


@dataclass(frozen=True)
class Result:
    """The outcome of a command. `exit_code` is None if it was stopped at its timeout of `seconds`."""

    exit_code: int | None
    report: Mapping[str, Any] = field(default_factory=dict)
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0

    @property
    def printed(self) -> list[dict[str, Any]]:
        """The lines of JSON that the job printed."""
        return [json.loads(line) for line in self.stdout.splitlines() if line.startswith('{"')]


class Runner:
    """Runs commands in `directory`, and stops each after `seconds`."""

    def __init__(self, directory: Path, seconds: float) -> None:
        self.directory, self.seconds = directory, seconds
        self._numbers = itertools.count()
        self._signum = 0

    def note_signal(self, signum: int, frame: object) -> None:
        """Only records the signal. Raising could lose a process that is started but not yet listed."""
        self._signum = self._signum or signum

    def raise_if_interrupted(self) -> None:
        if self._signum:
            raise Interrupted(self._signum)

    def rankrun(self, command: str, *nodes: Command) -> Result:
        """Starts a launcher for each of `nodes`, and returns the report of the first."""
        reports = [self.directory / f"{next(self._numbers)}.json" for _ in nodes]
        result = self.run(
            *(
                ([sys.executable, "-m", "rankrun", command, "--report", str(report), *words], environ)
                for report, (words, environ) in zip(reports, nodes, strict=True)
            )
        )
        # After a timeout, the report would only describe the signal that we sent.
        has_report = result.exit_code is not None and reports[0].exists()
        report = json.loads(reports[0].read_text()) if has_report else {}
        return replace(result, report=report)

    def run(self, *commands: Command) -> Result:
        """Runs the commands concurrently. The result has the first exit code that is not 0."""
        self.raise_if_interrupted()
        processes: list[subprocess.Popen[bytes]] = []
        number = next(self._numbers)
        out, err = self.directory / f"{number}.out", self.directory / f"{number}.err"
        deadline = time.monotonic() + self.seconds
        try:
            for argv, environ in commands:
                debug(f"doctor: {shlex.join(argv)}")
                with out.open("ab") as stdout, err.open("ab") as stderr:
                    processes.append(
                        subprocess.Popen(
                            argv,
                            env=environ,
                            cwd=self.directory,
                            stdin=subprocess.DEVNULL,
                            stdout=stdout,
                            stderr=stderr,
                            start_new_session=True,
                        )
                    )
            while None in (codes := [process.poll() for process in processes]):
                if self._signum or time.monotonic() > deadline:
                    break
                time.sleep(_POLL_SECONDS)
        finally:
            _stop([process for process in processes if process.poll() is None])
        self.raise_if_interrupted()
        exit_code = None if None in codes else next(filter(None, codes), 0)
        out_text, err_text = (path.read_text(errors="replace") for path in (out, err))
        return Result(exit_code, {}, out_text, err_text, self.seconds)


@contextlib.contextmanager
def open_runner(seconds: float) -> Iterator[Runner]:
    """Yields a runner in a temporary directory. Until that is removed, signals only raise `Interrupted`."""
    runner = Runner(Path(), seconds)
    handled = [signum for signum in _STOP_SIGNALS if signal.getsignal(signum) != signal.SIG_IGN]
    before = {signum: signal.signal(signum, runner.note_signal) for signum in handled}
    try:
        with tempfile.TemporaryDirectory(prefix="rankrun-doctor-") as name:
            runner.directory = Path(name).resolve()
            yield runner
        runner.raise_if_interrupted()
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)


def isolated_environment(environ: Mapping[str, str], directory: Path) -> dict[str, str]:
    """Returns the environment for launches that run in `directory` and keep all their files there."""
    kept = {
        name: value
        for name, value in without_rank_variables(environ).items()
        if name == DEBUG_VARIABLE or not name.startswith(_DROPPED_PREFIXES)
    }
    if search_path := kept.get("PYTHONPATH"):
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    if os.sep in kept.get("PYTHON_EXEC", ""):
        kept["PYTHON_EXEC"] = os.path.abspath(kept["PYTHON_EXEC"])
    own = {
        "RANKRUN_STATE_DIR": str(directory / "state"),
        "RANKRUN_TOKEN": os.urandom(16).hex(),
        "TMPDIR": str(directory),
        "XDG_CACHE_HOME": str(directory / "cache"),
    }
    return kept | _OVERRIDES | own


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Asks the launchers to stop their ranks. A launcher may be broken, so whatever survives is killed."""
    tree: list[psutil.Process] = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            tree += [root, *root.children(recursive=True)]
        process.terminate()
    _wait_while(lambda: any(process.poll() is None for process in processes))
    for member in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    _wait_while(lambda: any(map(_is_alive, tree)))
    for process in processes:
        process.poll()


def _wait_while(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    while condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    """A zombie counts as dead, because a container may have no init process to reap it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
