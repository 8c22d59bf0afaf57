"""A realistic run, and run directories that are written from it as a launcher writes them."""

import itertools
import threading
import time
from dataclasses import replace
from pathlib import Path

from rankrun.core.report import JobResult, Report, RunInfo
from rankrun.core.status_view import Frame, Lane, StatusView, Step
from rankrun.runs.directory import RunDirectory
from rankrun_preflight.findings import CheckResult, Finding, Location

TORCH = "/opt/venv/lib/python3.11/site-packages/torch"
CAUSE = Finding(
    "collective-mismatch",
    "error",
    "deadlock after 3.1 s: rank 0 calls broadcast where the others call all_reduce\n\n"
    "rank 0      (gpu-01)      broadcast     train.py:91\n"
    "ranks 1-15  (gpu-[01-02]) all_reduce    train.py:97\n\n"
    "The ranks diverged at train.py:90    if rank == 0 and step % 100 == 0:",
    "let every rank call broadcast, and gate only the saving.",
    (0,),
    ("gpu-01",),
    (Location("train.py", 91),),
)
CHECKS = (CheckResult("symmetry", "pass"), CheckResult.unchecked("memory", "name the model with --model"))


def _lane(ranks, hosts, operation, line, odd):
    stack = (
        Frame("train.py", 120, "<module>", "main()", own=True),
        Frame("train.py", line, "main", f"dist.{operation}(loss)", own=True),
        Frame(f"{TORCH}/distributed/c10d_logger.py", 83, "wrapper"),
        Frame(f"{TORCH}/distributed/distributed_c10d.py", 2810, operation),
    )
    steps = (
        Step("world", 40, "all_gather", "bfloat16[4096, 1024]", "model.py:52", 3.9),
        Step("world", 41, "reduce_scatter", "float32[16777216]", "train.py:84", 3.5),
        Step("world", 42, operation, "float32[1]", f"train.py:{line}", 3.1, "parted"),
    )
    return Lane(ranks, hosts, f"in {operation}, for 3 s", odd, stack, steps)


class Runs:
    cause = CAUSE
    status_view = StatusView(
        time.time(),
        (_lane("1-15", "gpu-[01-02]", "all_reduce", 97, False), _lane("0", "gpu-01", "broadcast", 91, True)),
        "rank 5 (gpu-01) came last in 18 of the last 20 collectives, by 0.4 s",
    )

    def __init__(self, environ):
        self.environ, self.directory = environ, Path(environ["RANKRUN_STATE_DIR"], "runs")
        self._numbers = itertools.count(1)
        self._over = threading.Event()

    def report(self, run_id=None, cause=CAUSE):
        number = next(self._numbers)
        run = RunInfo(run_id or f"20260114-{number:06}-abc{number:03}", 1768383012, 7, 16, 2, "gpu-[01-02]")
        return Report(JobResult("diverged", 70, (cause,)) if cause else JobResult("ok", 0), CHECKS, run)

    def begun(self, report=None, command="train.py --lr 3e-4"):
        directory = RunDirectory(self.environ, command)
        directory.begin(replace(report or self.report(), ending=JobResult.refused()))
        return directory

    def ended(self, report=None, status_view=status_view, **options):
        report = report or self.report()
        directory = self.begun(report, **options)
        if status_view:
            directory.show(status_view)
        directory.end(report)
        return directory

    def live(self, status_view=status_view, **options):
        directory = self.begun(**options)

        def answer():
            while not self._over.wait(0.02):
                if directory.status_view_wanted():
                    directory.show(status_view)

        threading.Thread(target=answer).start()
        return directory

    def close(self):
        self._over.set()
