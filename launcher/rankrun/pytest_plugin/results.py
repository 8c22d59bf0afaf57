"""Makes one result of a test from the reports of its ranks and the verdict of its job.

In order, a test ends as a rank's own failure, a rank's death, a rank's skip or xfail, or the job's verdict.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_ranks

_DEATHS = ("rank-exited", "rank-killed", "rank-not-started", "rank-out-of-memory")
# These may be why a rank has failed. Any other finding only tells how its peers fared without it.
_WRONG_CALLS = ("collective-data-mismatch", "collective-mismatch")
Record = dict[str, Any]


class Records:
    """Follows the files in which the ranks record what happens. See rank.py."""

    def __init__(self, directory: Path, nproc: int) -> None:
        self.nproc = nproc
        self._offsets = {directory / f"rank{rank}": 0 for rank in range(nproc)}
        self._records: list[Record] = []

    @property
    def have_started(self) -> bool:
        return any(path.exists() for path in self._offsets)

    def refresh(self) -> None:
        for path, offset in self._offsets.items():
            if path.exists() and path.stat().st_size > offset:
                whole, newline, _ = path.read_bytes()[offset:].rpartition(b"\n")
                self._records += map(json.loads, whole.splitlines())
                self._offsets[path] += len(whole + newline)

    def of(self, event: str) -> list[Record]:
        return sorted((each for each in self._records if each["event"] == event), key=lambda each: each["at"])

    def in_teardown(self) -> set[int]:
        reports = (each for each in self.of("report") if not each["is_subtest"])
        past_call = {each["rank"] for each in reports if _phase(each) == "call" or _has_left(each)}
        return past_call - {each["rank"] for each in self.of("ended")}

    def departures(self) -> list[Record]:
        """The reports of ranks that left the test's path by themselves, so that others may wait in vain."""
        return [each for each in self.of("report") if _has_left(each) and not each["is_secondary"]]


@dataclass
class Result:
    """`reports` has, by phase, the rank's report that stands for all. `verdict` fails the call instead."""

    reports: dict[str, pytest.TestReport] = field(default_factory=dict)
    verdict: str = ""
    remarks: list[Finding] = field(default_factory=list)


def decide(config: pytest.Config, records: Records, job_report: Mapping[str, Any]) -> Result:
    findings = list(map(_finding, job_report["findings"]))
    cause = findings[0].code if job_report["outcome"] != "ok" else ""
    result, departures = Result(), records.departures()
    in_teardown = [each for each in departures if _phase(each) == "teardown"]
    in_test = [each for each in departures if _phase(each) != "teardown"]
    failures = [each for each in in_test if _has_failed(each)]
    # A test may expect to lose a peer.
    skips = in_test or [
        each for each in records.of("report") if "wasxfail" in each["report"] and _has_left(each)
    ]
    if in_teardown:
        result.reports["teardown"] = _merge(config, in_teardown, records.nproc)
    if chosen := failures or (skips if cause not in _DEATHS else []):
        report = result.reports[_phase(chosen[0])] = _merge(config, chosen, records.nproc)
        stopped = _unfinished(records) - {each["rank"] for each in records.of("ended")}
        if stopped and cause == "interrupted" and isinstance(report.longrepr, tuple):
            file, line, reason = report.longrepr
            who = f"{name_ranks(each['rank'] for each in chosen)} skipped, so {name_ranks(stopped)}"
            report.longrepr = file, line, f"{reason} ({who} did not finish)"
    elif cause and (cause in _DEATHS or not in_teardown or _unfinished(records)):
        result.verdict = render(findings)
        return result
    elif (missing := _unfinished(records)) and not config.getoption("setuponly", False):
        result.verdict = f"{name_ranks(missing)} exited with code 0 before the end of the test"
    elif calls := [each for each in records.of("report") if _phase(each) == "call"]:
        first = min(calls, key=lambda each: each["rank"])
        result.reports["call"] = _load(config, first)  # it may be an XPASS
    result.remarks = [each for each in findings if not cause or each.code in (*_DEATHS, *_WRONG_CALLS)]
    return result


def _finding(data: Mapping[str, Any]) -> Finding:
    """Leaves out the end of a dead rank's output, since pytest shows all of it, with a crash's stack."""
    message, fix = data["message"].partition("The end of its standard error")[0], data["fix"]
    if "PYTHONFAULTHANDLER" in fix:
        fix = "this is a crash in native code. The rank's standard error shows the Python line."
    return Finding(data["code"], data["severity"], message, fix)


def _phase(record: Record) -> str:
    return str(record["report"]["when"])


def _has_failed(record: Record) -> bool:
    return bool(record["report"]["outcome"] == "failed")


def _has_left(record: Record) -> bool:
    """A rank that passes a strict xfail has a failed report too, but has raised nothing."""
    return bool(record["raised"] and record["report"]["outcome"] != "passed")


def _unfinished(records: Records) -> set[int]:
    return set(range(records.nproc)) - {
        each["rank"] for each in records.of("report") if _phase(each) == "call"
    }


def render(findings: Iterable[Finding]) -> str:
    return "\n\n".join(finding.render().removeprefix("rankrun: ") for finding in findings)


def _load(config: pytest.Config, record: Record) -> pytest.TestReport:
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(
        config=config, data=record["report"]
    )
    if isinstance(report.longrepr, list):  # the file, line and reason of a skip
        report.longrepr = tuple(report.longrepr)
    return report


def _merge(config: pytest.Config, records: Sequence[Record], nproc: int) -> pytest.TestReport:
    """The report of the earliest failure, with the ranks that share it and a line for each of the others."""
    reports = [(each["rank"], _load(config, each)) for each in records]
    alike = [(rank, report) for rank, report in reports if _place(report) == _place(reports[0][1])]
    shown_rank, shown = min(alike, key=lambda pair: pair[0])
    if not shown.failed:
        return shown
    by_summary: dict[str, set[int]] = {_summary(shown): set()}
    for rank, report in sorted(reports, key=lambda pair: pair[0]):
        by_summary.setdefault(_summary(report), set()).add(rank)
    rows = [f"{name_ranks(ranks)}: {summary}" for summary, ranks in by_summary.items()]
    who = name_ranks(by_summary[_summary(shown)])
    longrepr: Any = shown.longrepr
    if getattr(longrepr, "reprcrash", None):
        longrepr.reprcrash.message = f"{who}: {longrepr.reprcrash.message}"
        longrepr.addsection(f"the traceback above is that of rank {shown_rank} of {nproc}", "\n".join(rows))
    else:
        shown.longrepr = "\n".join([f"{who}: {longrepr}", *rows[1:]])
    return shown


def _place(report: pytest.TestReport) -> object:
    return report.when, _last_line(report) or report.longreprtext


def _last_line(report: pytest.TestReport) -> str:
    """The last line of the traceback as pytest shows it. With unittest, the crash is inside `case.py`."""
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", ())
    shown = getattr(entries[-1], "reprfileloc", None) if entries else None
    place = shown or getattr(report.longrepr, "reprcrash", None)
    return f"{Path(place.path).name}:{place.lineno}" if place else ""


def _summary(report: pytest.TestReport) -> str:
    if crash := getattr(report.longrepr, "reprcrash", None):
        headline = crash.message.partition("\n")[0]
        return f"{headline} ({_last_line(report)})"
    return report.longreprtext.strip().partition("\n")[0]
