"""Finds the run that the user means, and opens its directory."""

import os
import re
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
    liveness_of,
)

_MAX_MATCHES_SHOWN = 4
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

    def report(self) -> tuple[dict[str, Any], ReportSummary]:
        return layout.read_report(os.path.join(self.directory, REPORT))

    def status_view(self) -> StatusView | None:
        path = os.path.join(self.directory, STATUS_VIEW)
        return (
            layout.decode_document(StatusView, layout.read_json(path), path) if os.path.exists(path) else None
        )


def all_runs(environ: Mapping[str, str], note: Callable[[str], None]) -> list[StoredRun]:
    """Returns the runs, newest first. `note` is told if the newest is unreadable, as the user may mean it."""
    runs: list[StoredRun] = []
    for number, directory in enumerate(_directories(environ)):
        try:
            runs.append(StoredRun.open(directory))
        except (RunError, OSError) as error:
            if number == 0 and os.path.exists(os.path.join(directory, RUN_INFO)):
                note(f"skipping the latest run: {error}")
    return sorted(runs, key=lambda run: run.info.started, reverse=True)


def preferring_this_directory(runs: Iterable[StoredRun]) -> list[StoredRun]:
    """Sorts the runs that were started in the current directory first."""
    here = os.getcwd()
    return sorted(runs, key=lambda run: run.info.folder != here)


def last_ended(runs: Iterable[StoredRun]) -> StoredRun | None:
    over = sorted((run for run in runs if run.state != "live"), key=lambda run: run.last_seen, reverse=True)
    return next(iter(preferring_this_directory(over)), None)


def find_run(name: str, environ: Mapping[str, str]) -> StoredRun | None:
    """Finds a run by its path, its id, or the start or end of its id. Returns None for any other file."""
    if os.path.exists(name):
        directory = os.path.dirname(os.path.abspath(name)) if os.path.basename(name) == RUN_INFO else name
        return StoredRun.open(directory) if _is_run_directory(directory) else None
    directories = {os.path.basename(directory): directory for directory in _directories(environ)}
    matches = [each for each in directories if name and (each.startswith(name) or each.endswith(name))]
    if len(matches) > 1:
        shown = ", ".join(matches[:_MAX_MATCHES_SHOWN])
        if len(matches) > _MAX_MATCHES_SHOWN:
            shown += ", ..."
        raise RunError(f"{name} could be any of {len(matches)} runs: {shown}")
    if not matches:
        raise RunError(f"{name} is not a file, and no run in {where(environ)} has that id")
    return StoredRun.open(directories[matches[0]])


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
