"""Lists runs, for `rankrun runs` and wherever an answer mentions other runs."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rankrun.runs.catalogue import StoredRun
from rankrun.runs.incidents import Downtime
from rankrun.runs.layout import ReportSummary, RunError, is_requeued
from rankrun.runs.text import exact_duration, format_time, one_line, table
from rankrun_preflight.findings import Finding

_COMMAND_WIDTH = 60
_DIRECTORY_WIDTH = 32
_MAX_MENTIONED = 5


@dataclass(frozen=True)
class ListedRun:
    """A run with its report, which is None if it cannot be read."""

    run: StoredRun
    report: ReportSummary | None

    @classmethod
    def read(cls, run: StoredRun) -> "ListedRun":
        try:
            return cls(run, run.report()[1])
        except RunError:
            return cls(run, None)

    @property
    def cause(self) -> Finding | None:
        findings = self.report.findings if self.report else ()
        return next((finding for finding in findings if finding.severity == "error"), None)

    @property
    def restarts(self) -> int:
        return self.report.run.restarts if self.report and self.report.run else 0

    @property
    def is_requeued(self) -> bool:
        return is_requeued(self.report.findings if self.report else ())

    def to_json(self) -> dict[str, Any]:
        run, report = self.run, self.report
        return {
            **asdict(run.info),
            "state": run.shown_state,
            "seconds": round(run.seconds, 3),
            "outcome": report.outcome if report else "unknown",
            "exit_code": report.exit_code if report else None,
            "cause": asdict(self.cause) if self.cause else None,
            "restarts": self.restarts,
            "requeued": self.is_requeued,
            "time_lost": round(Downtime.of_report(report, run.until).total, 3) if report else None,
        }

    def cells(self) -> dict[str, str]:
        run = self.run
        outcome = self.report.outcome if self.report else "unreadable"
        if self.is_requeued:  # a job that saved its state and exited with 0 has not finished
            outcome += ", requeued"
        return {
            "RUN": run.info.id,
            "STARTED": format_time(run.info.started, "%b %d %H:%M"),
            "DURATION": exact_duration(run.seconds),
            "OUTCOME": outcome if run.state == "ended" else run.shown_state,
            "CAUSE": self.cause.code if self.cause else "",
            "RESTARTS": str(self.restarts or ""),
            "SLURM JOB": str(run.info.slurm_job),
            "DIRECTORY": _short_directory(run.info.folder),
            "COMMAND": one_line(run.info.command, _COMMAND_WIDTH),
        }


def run_table(runs: Sequence[ListedRun]) -> list[str]:
    """Returns a heading and a line for each run, without the columns that would say nothing."""
    rows = [run.cells() for run in runs]
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    if all(each.run.is_from_this_directory for each in runs):
        names = [name for name in names if name != "DIRECTORY"]
    return table([names, *([row[name] or "-" for name in names] for row in rows)])


def mention(heading: str, runs: Sequence[StoredRun]) -> str:
    """Returns a paragraph about the first few of these runs, or "" if there are none."""
    if not runs:
        return ""
    lines = run_table([ListedRun.read(run) for run in runs[:_MAX_MENTIONED]])
    if len(runs) > _MAX_MENTIONED:
        lines.append(f"and {len(runs) - _MAX_MENTIONED} more; see rankrun runs")
    return "\n  ".join([heading, *lines])


def _short_directory(path: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    if home and (path == home or path.startswith(f"{home}/")):
        path = f"~{path.removeprefix(home)}"
    return path if len(path) <= _DIRECTORY_WIDTH else f"...{path[3 - _DIRECTORY_WIDTH :]}"
