"""Finds the run that the user means, and opens its folder."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rankrun.core.status_view import StatusView
from rankrun.runs import layout
from rankrun.runs.layout import CARD, REPORT, RUN_ID, STATUS_VIEW, Life, RunError, RunInfo, Verdict, life_of

_MAX_MATCHES_SHOWN = 4
# How our files begin, which tells them from logs and other tools' files even if they are cut short.
_REPORT_START = re.compile(rb'\W*schema"\s*:\s*[0-9]+\s*,\s*"outcome"')
_CARD_START = re.compile(rb'\W*format"\s*:\s*[0-9]+\s*,\s*"id"')


@dataclass(frozen=True)
class StoredRun:
    folder: str
    card: RunInfo
    state: Life | Literal["ended"]
    last_sign: float

    @classmethod
    def open(cls, folder: str) -> "StoredRun":
        life, last_sign = life_of(folder)  # first, or a run that ends just now would seem dead
        card = layout.read_card(folder)
        if card.ended is not None:
            return cls(folder, card, "ended", card.ended)
        return cls(folder, card, life, last_sign or card.started)

    def report(self) -> tuple[dict[str, Any], Verdict]:
        return layout.read_report(os.path.join(self.folder, REPORT))

    def status_view(self) -> StatusView | None:
        path = os.path.join(self.folder, STATUS_VIEW)
        return layout.rebuild(StatusView, layout.read_json(path), path) if os.path.exists(path) else None


def all_runs(environ: Mapping[str, str], note: Callable[[str], None]) -> list[StoredRun]:
    """Latest start first. It is noted if the very latest cannot be read, since the user may mean that one."""
    runs: list[StoredRun] = []
    for number, folder in enumerate(_folders(environ)):
        try:
            runs.append(StoredRun.open(folder))
        except (RunError, OSError) as error:
            if number == 0 and os.path.exists(os.path.join(folder, CARD)):
                note(f"passing over the latest run: {error}")
    return sorted(runs, key=lambda run: run.card.started, reverse=True)


def preferring_this_folder(runs: Iterable[StoredRun]) -> list[StoredRun]:
    here = os.getcwd()
    return sorted(runs, key=lambda run: run.card.folder != here)


def last_ended(runs: Iterable[StoredRun]) -> StoredRun | None:
    over = sorted((run for run in runs if run.state != "live"), key=lambda run: run.last_sign, reverse=True)
    return next(iter(preferring_this_folder(over)), None)


def find_run(name: str, environ: Mapping[str, str]) -> StoredRun | None:
    """By path, by id, or by the start or end of an id. None for a path that is not a run's."""
    if os.path.exists(name):
        folder = os.path.dirname(os.path.abspath(name)) if os.path.basename(name) == CARD else name
        return StoredRun.open(folder) if _is_run_folder(folder) else None
    folders = {os.path.basename(folder): folder for folder in _folders(environ)}
    matches = [each for each in folders if name and (each.startswith(name) or each.endswith(name))]
    if len(matches) > 1:
        shown = ", ".join(matches[:_MAX_MATCHES_SHOWN]) + ", ..." * (len(matches) > _MAX_MATCHES_SHOWN)
        raise RunError(f"{name} could be any of {len(matches)} runs: {shown}")
    if not matches:
        raise RunError(f"{name} is no file, and no run in {where(environ)}")
    return StoredRun.open(folders[matches[0]])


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
    try:
        return layout.runs_folder(environ)
    except ValueError as error:
        raise RunError(f"{error}; set RANKRUN_STATE_DIR") from error


def _folders(environ: Mapping[str, str]) -> list[str]:
    runs = where(environ)
    try:
        names = os.listdir(runs)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [os.path.join(runs, name) for name in sorted(filter(RUN_ID.fullmatch, names), reverse=True)]


def _is_run_folder(path: str) -> bool:
    if _begins_with(os.path.join(path, CARD), _CARD_START):
        return True
    return os.path.isdir(path) and bool(RUN_ID.fullmatch(os.path.basename(os.path.abspath(path))))


def _begins_with(path: str, start: re.Pattern[bytes]) -> bool:
    if not os.path.isfile(path):  # what is read from a pipe is gone
        return False
    with open(path, "rb") as file:
        return bool(start.match(file.read(256).replace(b"\0", b"")))  # UTF-16 too
