"""A launcher's side of a run folder. It is a courtesy: whatever goes wrong with it, there is just none."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rankrun.core.files import make_private, write_whole
from rankrun.core.report import Report
from rankrun.core.status_view import StatusView
from rankrun.runs.layout import (
    CARD,
    FORMAT,
    OWN_FILE,
    REPORT,
    REQUEST,
    RUN_ID,
    STATUS_VIEW,
    Launcher,
    NewerFormatError,
    RunError,
    RunInfo,
    life_of,
    new_id,
    read_card,
    runs_folder,
)

# Removes the oldest run folders. It is on the path of each launch, so it opens only those that may go.

MAX_RUNS = 100
MAX_REMOVED_AT_ONCE = 10
# A job on another host that is silent may only be suspended.
SILENCE_SECONDS = 7 * 24 * 3600


def prune(runs: str) -> None:
    with os.scandir(runs) as entries:
        folders = [e for e in entries if RUN_ID.fullmatch(e.name) and e.is_dir(follow_symlinks=False)]
    if len(folders) <= MAX_RUNS:
        return
    removed = 0
    # By the last change and not by name, or a long run would go as soon as it had ended.
    for folder in sorted(folders, key=_changed)[:-MAX_RUNS]:
        with contextlib.suppress(OSError):  # another launch may be at it too
            removed += _remove(folder.path)
        if removed == MAX_REMOVED_AT_ONCE:
            return


def _changed(folder: os.DirEntry[str]) -> tuple[float, str]:
    try:
        return folder.stat().st_mtime, folder.name
    except OSError:
        return 0, folder.name


def _remove(folder: str) -> bool:
    names = os.listdir(folder)
    if not all(map(OWN_FILE.fullmatch, names)):
        return False
    life, last_sign = life_of(folder)
    if life == "live" or (life == "silent" and time.time() - last_sign < SILENCE_SECONDS):
        return False
    try:
        read_card(folder)
    except NewerFormatError:  # it may show life in a way that we do not know
        return False
    except RunError:
        pass
    for name in names:
        os.unlink(os.path.join(folder, name))
    os.rmdir(folder)
    return True


class RunFolder:
    """`command` must be redacted already. `id` is empty while there is no folder."""

    def __init__(self, environ: Mapping[str, str], command: str) -> None:
        self.id = ""
        self._environ, self._command = environ, command
        self._folder = ""
        self._started = time.time()
        # A driver and its node may share the folder, so each has a file of its own.
        self._launcher_file = f"launcher-{os.urandom(4).hex()}.json"
        self._last_request = b""

    def begin(self, report: Report) -> None:
        """The ranks are about to start, or to start again."""
        if self.id:
            self._remove(STATUS_VIEW)  # it is of ranks that are gone
        self._make(report)
        self._write(self._launcher_file, asdict(Launcher.this()))
        self._describe({**report.to_json(), "outcome": "unknown", "exit_code": None}, ended=None)

    def status_view_wanted(self) -> bool:
        """True once for each request by `rankrun status`. Calling it is also the sign of life."""
        if not self.id:
            return False
        with contextlib.suppress(OSError):
            os.utime(self._path(self._launcher_file))
        with contextlib.suppress(OSError):
            if REQUEST in os.listdir(self._folder):  # a listing makes NFS forget that there was none
                with open(self._path(REQUEST), "rb") as file:
                    previous, self._last_request = self._last_request, file.read(64)
                return self._last_request != previous
        return False

    def show(self, status_view: StatusView) -> None:
        if self.id:
            # The stamp tells `status` that this is a new answer, without comparing two hosts' clocks.
            self._write(STATUS_VIEW, {"stamp": os.urandom(8).hex(), **asdict(status_view)}, indent=None)

    def end(self, report: Report) -> None:
        try:
            self._make(report)
            self._describe(report.to_json(), ended=time.time())
        finally:
            if self._folder:
                self._remove(self._launcher_file)

    def _make(self, report: Report) -> None:
        if not self._folder:
            self._folder = os.path.join(runs_folder(self._environ), report.run.id if report.run else new_id())
        make_private(os.path.dirname(self._folder))
        os.makedirs(self._folder, 0o700, exist_ok=True)
        if not self.id:
            prune(os.path.dirname(self._folder))

    def _describe(self, report_json: dict[str, Any], ended: float | None) -> None:
        """The card comes last, so that a reader who sees it finds the report that goes with it."""
        card = RunInfo(os.path.basename(self._folder), self._command, _working_folder(), self._started, ended)
        self._write(REPORT, report_json)
        self._write(CARD, {"format": FORMAT, **asdict(card)})
        self.id = card.id

    def _write(self, name: str, document: dict[str, Any], indent: int | None = 1) -> None:
        write_whole(self._path(name), json.dumps(document, indent=indent) + "\n")

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            os.unlink(self._path(name))

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
