"""`--metrics-file`: a job's figures in Prometheus's text format, for node_exporter's textfile collector."""

import itertools
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait

from rankrun.alerts.events import JobName
from rankrun.core.files import write_atomically
from rankrun.core.progress import TrainingProgress
from rankrun.core.report import Incident, JobMetrics, JobResult, Report, RunInfo
from rankrun.runs.incidents import Downtime
from rankrun.runs.recorder import Receiver
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.threads import start_thread

_REFRESH_SECONDS = 5.0
# These are links to an open file, such as the job's log, which must not be replaced.
_STREAM = re.compile(r"/dev/(std|fd/)|/proc/")
# A name that ends in _total is a counter, and any other is a gauge.
_HELP = {
    "info": "The job's script, RANKRUN_JOB_ID and SLURM job id, as labels.",
    "running": "1 until the job has ended, and then 0.",
    "exit_code": "The job's exit code, once it has ended.",
    "updated_timestamp_seconds": "When this file was written.",
    "start_timestamp_seconds": "When the ranks were first started.",
    "world_size": "The number of ranks.",
    "progress_collectives_total": "The collectives that the job has finished, in all attempts.",
    "last_progress_timestamp_seconds": "When the job last finished a collective.",
    "stalled": "1 from a job-stalled warning until the next progress or restart.",
    "rank_wait_seconds_total": "The time that a rank has waited for other ranks, in all attempts.",
    "restarts_total": "The restarts of the job.",
    "lost_seconds": "The time from the last progress before each restart to the first progress after it.",
    "goodput_ratio": (
        "The share of the time since the start that was not lost to failures, restarts or reported stalls."
        " Work that is redone since a checkpoint counts as good."
    ),
}

_Span = tuple[float, float]
_Sample = tuple[str, Mapping[str, str], float]  # a name, its own labels, and the value


class JobFigures:
    """Adds up a job's figures over its attempts. Each `now` is a Unix time on this host's clock."""

    def __init__(self, job: JobName) -> None:
        self._job = job
        self._run: RunInfo | None = None
        self._run_id = ""
        self._restarts = 0
        self._ending: JobResult | None = None
        self._started_at: float | None = None
        self._clock_offset = 0.0  # the coordinator's clock, which the figures use, minus this host's
        self._incidents: Sequence[Incident] = ()
        self._progress = TrainingProgress()  # the latest, of whichever attempt
        self._collectives = 0
        self._waits: list[float] = []
        self._last_progress_at: float | None = None
        self._stalls: list[_Span] = []
        self._stalled_since: float | None = None

    def begin(self, report: Report, now: float) -> None:
        self._started_at = now if self._started_at is None else self._started_at
        self._end_stall(now + self._clock_offset)
        self._follow(report)

    def warn(self, finding: Finding, now: float) -> None:
        if finding.code == "job-stalled" and self._stalled_since is None:
            self._stalled_since = self._last_progress_at or now + self._clock_offset

    def measure(self, metrics: JobMetrics, now: float) -> None:
        self._clock_offset = metrics.taken - now
        self._incidents = metrics.incidents
        # An attempt is known by its first progress, since a driver may hear of a restart out of order.
        progress = metrics.progress
        before = (
            self._progress if self._progress.first_at in (None, progress.first_at) else TrainingProgress()
        )
        self._progress = progress
        self._collectives += max(0, progress.collectives - before.collectives)
        waits = itertools.zip_longest(self._waits, progress.waits, before.waits, fillvalue=0.0)
        self._waits = [total + max(0.0, new - old) for total, new, old in waits]
        if progress.last_at and progress.last_at != self._last_progress_at:
            self._last_progress_at = progress.last_at
            self._end_stall(progress.last_at)

    def end(self, report: Report, run_id: str) -> None:
        self._ending, self._run_id = report.ending, self._run_id or run_id
        self._follow(report)

    def render(self, now: float) -> str:
        """Every sample has the run's id, since an exporter rejects a series that two files share."""
        lines = []
        for short_name, samples in itertools.groupby(self._samples(now), key=lambda sample: sample[0]):
            name, kind = f"rankrun_{short_name}", "counter" if short_name.endswith("_total") else "gauge"
            lines += [f"# HELP {name} {_HELP[short_name]}", f"# TYPE {name} {kind}"]
            for _, labels, value in samples:
                lines.append(f"{name}{{{_labels({'run_id': self._run_id, **labels})}}} {round(value, 4)}")
        return "\n".join(lines) + "\n"

    def _follow(self, report: Report) -> None:
        self._restarts = max(self._restarts, report.restarts)
        if len(report.incidents) > len(self._incidents) or (self._ending and report.incidents):
            self._incidents = report.incidents
        if report.run:
            self._run, self._run_id = report.run, report.run.id
            self._waits += [0.0] * (report.run.world_size - len(self._waits))

    def _end_stall(self, at: float) -> None:
        if self._stalled_since is not None:
            self._stalls.append((self._stalled_since, at))
        self._stalled_since = None

    def _samples(self, now: float) -> Iterable[_Sample]:
        ids = {
            "job_id": self._run.job_id if self._run else "",
            "slurm_job_id": self._job.slurm_job.shown or "",
        }
        yield "info", {"script": self._job.script, **ids}, 1
        yield "running", {}, 0 if self._ending else 1
        if self._ending:
            yield "exit_code", {"outcome": self._ending.outcome}, self._ending.exit_code
        yield "updated_timestamp_seconds", {}, now
        yield "restarts_total", {}, self._restarts
        if self._run:
            # The launched ranks may have spawned more.
            yield "world_size", {}, max(self._run.world_size, len(self._progress.waits))
        if self._started_at is None:  # no rank has run, or this node speaks for a lost coordinator
            return
        yield "start_timestamp_seconds", {}, self._started_at
        yield "progress_collectives_total", {}, self._collectives
        if self._last_progress_at:
            yield "last_progress_timestamp_seconds", {}, self._last_progress_at
        yield "stalled", {}, 0 if self._ending or self._stalled_since is None else 1
        for rank, seconds in enumerate(self._waits):
            yield "rank_wait_seconds_total", {"rank": str(rank)}, seconds
        until = now + self._clock_offset
        downtime = Downtime.of(self._incidents, None, until)
        yield "lost_seconds", {}, downtime.total
        elapsed, idle = now - self._started_at, _covered([*downtime.spans, *self._idle_spans(until)])
        yield "goodput_ratio", {}, max(0.0, 1 - idle / elapsed) if elapsed > 0 else 1.0

    def _idle_spans(self, until: float) -> Iterable[_Span]:
        """The times without progress that no restart has followed."""
        yield from self._stalls
        if self._stalled_since is not None:
            yield self._stalled_since, until
        if self._ending and self._ending.outcome not in ("ok", "interrupted") and self._last_progress_at:
            yield self._last_progress_at, until


def _covered(spans: Iterable[_Span]) -> float:
    """The seconds that lie in at least one of the spans."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _labels(labels: Mapping[str, str]) -> str:
    def escape(value: str) -> str:
        value = value.encode(errors="replace").decode()
        return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")

    return ",".join(f'{name}="{escape(value)}"' for name, value in labels.items())


class MetricsFile(Receiver):
    """Writes the file at each change and every few seconds, from the first start to the end."""

    name = "the metrics file"
    options = ("--metrics-file",)

    def __init__(self, path: str, job: JobName) -> None:
        self._path, self._figures = path, JobFigures(job)
        self._lock, self._changed = threading.Lock(), threading.Event()
        self._ended_at: float | None = None
        self._has_started = self._has_failed = False
        self._on_fault: Callable[[str], None] | None = None
        self._writing: Future[None] | None = None

    def open(self, on_fault: Callable[[str], None]) -> None:
        self._on_fault = on_fault
        self._writing = start_thread(self._keep_writing)

    def begin(self, report: Report) -> None:
        with self._lock:
            self._figures.begin(report, time.time())
        self._has_started = True
        self._changed.set()

    def warn(self, finding: Finding) -> None:
        with self._lock:
            self._figures.warn(finding, time.time())

    def measure(self, metrics: JobMetrics) -> None:
        with self._lock:
            self._figures.measure(metrics, time.time())
        if self._has_started:
            self._changed.set()

    def end(self, report: Report) -> None:
        with self._lock:
            self._ended_at = time.time()
            self._changed.set()
            self._figures.end(report, self.id)

    def close(self, deadline: float) -> None:
        if self._writing and wait([self._writing], max(0.0, deadline - time.monotonic())).not_done:
            self._fail("its storage does not answer")

    def _keep_writing(self) -> None:
        self._changed.wait()
        ended_at = None
        while ended_at is None:
            self._changed.wait(_REFRESH_SECONDS)
            with Guard(self.name) as guard:
                with self._lock:
                    self._changed.clear()
                    ended_at = self._ended_at
                    text = self._figures.render(ended_at or time.time())
                _write(self._path, text)
            if guard.fault:
                self._fail(getattr(guard.error, "strerror", None) or guard.fault)

    def _fail(self, reason: str) -> None:
        has_failed, self._has_failed = self._has_failed, True
        if self._on_fault and not has_failed:
            self._on_fault(
                f"cannot write the metrics to {self._path}, which does not affect the job: {reason}"
            )


def _write(path: str, text: str) -> None:
    target = os.path.realpath(path)  # a symbolic link stays one
    if _STREAM.match(path) or (os.path.exists(target) and not os.path.isfile(target)):
        raise OSError(0, "it is not a regular file")
    os.makedirs(os.path.dirname(target), exist_ok=True)
    write_atomically(target, text, 0o644, ignores_umask=True)  # the exporter runs as another user
