"""`spawn`'s timeout, which stops a job as a scheduler's time limit does: with SIGTERM to its launcher."""

import asyncio
import os
import signal
from dataclasses import replace

from rankrun.core.report import Report
from rankrun.core.status_view import StatusView
from rankrun.runs.recorder import Receiver
from rankrun.runs.text import lanes


class TimeLimit(Receiver):
    """Counts from the first start of the ranks, so it includes their imports but not the checks."""

    name = "the timeout"

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._has_expired = False
        self._status_view: StatusView | None = None

    def begin(self, report: Report) -> None:
        if self._seconds and not report.restarts:
            asyncio.get_running_loop().call_later(self._seconds, self._expire)

    def show(self, status_view: StatusView) -> None:
        self._status_view = status_view

    def explain(self, report: Report) -> Report:
        if self._seconds and self._has_expired:
            return as_timed_out(report, self._seconds, self._status_view)
        return report

    def _expire(self) -> None:
        self._has_expired, self._status_view = True, None
        os.kill(os.getpid(), signal.SIGTERM)


def as_timed_out(report: Report, seconds: float, status_view: StatusView | None) -> Report:
    """Makes the report of a job that was stopped at its timeout say so, and where the ranks were."""
    if report.ending.outcome != "interrupted":  # it ended by itself at the last moment
        return report
    where = lanes(status_view) if status_view else "Their stacks are not known, since they were not watched."
    cause, *others = report.ending.findings
    cause = replace(cause, message=f"the ranks were stopped at their timeout of {seconds:g} s\n{where}")
    return replace(report, ending=replace(report.ending, findings=(cause, *others)))
