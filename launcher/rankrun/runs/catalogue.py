"""Finds the run that the user means, and opens its directory."""

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rankrun.core.status_view import StatusView
from rankrun.runs import layout
from rankrun.runs.layout import (
    REPORT,
    RUN_ID,
    RUN_INFO,
    STATUS_VIEW,
    Liveness,
    ReportSummary,
    RunError,
    RunInfo,
    UnknownRunError,
    liveness_of,
)

_MAX_MATCHES_SHOWN = 4
SLURM_JOB_ID = re.compile(r"[0-9]+(_[0-9]+)?")
# How our files begin. This tells them from logs and from other tools' files, even if they are truncated.
_REPORT_START = re.compile(rb'\W*schema"\s*:\s*[0-9]+\s*,\s*"outcome"')
_RUN_INFO_START = re.compile(rb'\W*format"\s*:\s*[0-9]+\s*,\s*"id"')


@dataclass(frozen=True)
class StoredRun:
    """A run directory, as it was when it was opened. `last_seen` is the run's end or its last heartbeat."""

    directory: str
    info: RunInfo
    state: Liveness | Literal["ended"]
    last_seen: float

    @classmethod
    def open(cls, directory: str) -> "StoredRun":
        liveness, last_seen = liveness_of(directory)  # first, or a run that is just ending would seem dead
        info = layout.read_run_info(directory)
        if info.ended is not None:
            return cls(directory, info, "ended", info.ended)
        return cls(directory, info, liveness, last_seen or info.started)

    @property
    def shown_state(self) -> str:
        return "dead" if self.state == "silent" else self.state

    @property
    def until(self) -> float:
        """The time up to which the run is known to have lasted."""
        return time.time() if self.state == "live" else self.last_seen

    @property
    def seconds(self) -> float:
        return max(0.0, self.until - self.info.started)

    @property
    def is_from_this_directory(self) -> bool:
        return self.info.folder == layout.working_directory()

    def report(self) -> tuple[dict[str, Any], ReportSummary]:
        return layout.read_report(os.path.join(self.directory, REPORT))

    def status_view(self) -> StatusView | None:
        path = os.path.join(self.directory, STATUS_VIEW)
        try:
            return layout.decode_document(StatusView, layout.read_json(path), path)
        except RunError:
            if os.path.exists(path):  # asked afterwards, since a restart removes the file at any moment
                raise
            return None


@dataclass(frozen=True)
class Match:
    """The run that the user means, and the `others` of the SLURM job that the name also stands for."""

    run: StoredRun
    others: tuple[StoredRun, ...] = ()


def read_runs(environ: Mapping[str, str]) -> tuple[list[StoredRun], dict[str, str]]:
    """Returns the runs, newest first, and by id the reason why each of the others cannot be read."""
    runs, unreadable = [], {}
    for directory in _directories(environ):
        try:
            runs.append(StoredRun.open(directory))
        except (RunError, OSError) as error:
            if os.path.exists(os.path.join(directory, RUN_INFO)):  # else it is being made or removed
                unreadable[os.path.basename(directory)] = str(error)
    return sorted(runs, key=lambda run: run.info.started, reverse=True), unreadable


def all_runs(environ: Mapping[str, str], note: Callable[[str], None]) -> list[StoredRun]:
    """Returns the runs, newest first. `note` is told if the newest is unreadable, as the user may mean it."""
    runs, unreadable = read_runs(environ)
    if unreadable and all(run.info.id < max(unreadable) for run in runs):
        note(f"skipping the latest run: {unreadable[max(unreadable)]}")
    return runs


def preferring_this_directory(runs: Iterable[StoredRun]) -> list[StoredRun]:
    """Sorts the runs that were started in the current directory first."""
    return sorted(runs, key=lambda run: not run.is_from_this_directory)


def last_ended(runs: Iterable[StoredRun]) -> StoredRun | None:
    over = sorted((run for run in runs if run.state != "live"), key=lambda run: run.last_seen, reverse=True)
    return next(iter(preferring_this_directory(over)), None)


def newer_elsewhere(run: StoredRun, runs: Iterable[StoredRun]) -> list[StoredRun]:
    """Returns the runs from other directories that are live, or started or ended after this one."""
    return [
        other
        for other in runs
        if other.info.folder != run.info.folder
        and (other.until > run.until or other.info.started > run.info.started)
    ]


def runs_of_slurm_job(name: str, environ: Mapping[str, str]) -> list[StoredRun]:
    """Returns a SLURM job's runs, newest first. For an array's id, those of its other tasks follow."""
    if not SLURM_JOB_ID.fullmatch(name):
        return []
    runs, _ = read_runs(environ)
    own = [run for run in runs if name in (run.info.slurm_job_id, run.info.slurm_raw_job_id)]
    return own + [r for r in runs if (r.info.slurm_job_id or "").startswith(f"{name}_") and r not in own]


def find_run(name: str, environ: Mapping[str, str]) -> Match | None:
    """Finds a run by its path, its id, the start or end of its id, or else its SLURM job id.

    Returns None for any other file.
    """
    if os.path.exists(name):
        directory = os.path.dirname(os.path.abspath(name)) if os.path.basename(name) == RUN_INFO else name
        return Match(StoredRun.open(directory)) if _is_run_directory(directory) else None
    directories = {os.path.basename(directory): directory for directory in _directories(environ)}
    matches = [each for each in directories if name and (each.startswith(name) or each.endswith(name))]
    of_job = runs_of_slurm_job(name, environ)
    if len(matches) == 1:
        others = tuple(run for run in of_job if run.info.id != matches[0])
        return Match(StoredRun.open(directories[matches[0]]), others)
    if of_job:
        return Match(of_job[0], tuple(of_job[1:]))
    if matches:
        shown = ", ".join(matches[:_MAX_MATCHES_SHOWN])
        if len(matches) > _MAX_MATCHES_SHOWN:
            shown += ", ..."
        raise UnknownRunError(f"{name} could be any of {len(matches)} runs: {shown}")
    hint = "rankrun runs lists them"
    if SLURM_JOB_ID.fullmatch(name):
        hint += ". A SLURM job has a run only once it has passed its checks, or has been refused"
    raise UnknownRunError(f"{name} is not a file, and no run in {where(environ)} has that id; {hint}")


def is_report(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    if _begins_with(path, _REPORT_START):
        return True
    try:  # a tool may have put its keys in another order
        return path.endswith(".json") and {"schema", "outcome", "findings"} <= layout.read_json(path).keys()
    except RunError:
        return False


def where(environ: Mapping[str, str]) -> str:
    """Returns the directory that holds the runs. Raises RunError if there can be none."""
    try:
        return layout.runs_directory(environ)
    except ValueError as error:
        raise RunError(f"{error}; set RANKRUN_STATE_DIR") from error


def _directories(environ: Mapping[str, str]) -> list[str]:
    runs = where(environ)
    try:
        names = os.listdir(runs)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [os.path.join(runs, name) for name in sorted(filter(RUN_ID.fullmatch, names), reverse=True)]


def _is_run_directory(path: str) -> bool:
    if _begins_with(os.path.join(path, RUN_INFO), _RUN_INFO_START):
        return True
    return os.path.isdir(path) and bool(RUN_ID.fullmatch(os.path.basename(os.path.abspath(path))))


def _begins_with(path: str, start: re.Pattern[bytes]) -> bool:
    if not os.path.isfile(path):  # reading from a pipe would consume its data
        return False
    with open(path, "rb") as file:
        return bool(start.match(file.read(256).replace(b"\0", b"")))  # UTF-16 too
