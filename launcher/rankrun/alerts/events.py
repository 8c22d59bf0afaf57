"""Turns what is recorded about a run into events, each one once, and words them for people."""

import json
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from rankrun.core.report import Incident, JobResult, Report, RunInfo
from rankrun.runs.layout import SlurmJobId, is_requeued
from rankrun.runs.text import count
from rankrun_preflight.findings import Finding

FORMAT = 1
_LONGEST_MESSAGE = 8000
# With these limits a whole text stays below 4,000 characters, past which Slack splits a message.
_LONGEST_SUMMARY, _LONGEST_DETAILS, _LONGEST_FIX, _LONGEST_FOOTER = 700, 2000, 700, 400
_CUT = " [...] "
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_ZERO_WIDTH_SPACE = "\u200b"
_ENDINGS = {
    "ok": "finished",
    "interrupted": "was interrupted",
    "refused": "was refused",
    "host-lost": "ended for lack of a host",
    "diverged": "was stopped",
    "failed": "failed",
}

Kind = Literal["start", "warning", "failure", "restart", "end"]


@dataclass(frozen=True)
class JobName:
    """How people know a job. The script's arguments are left out, since they may hold unknown secrets."""

    script: str
    slurm_job: SlurmJobId = field(default_factory=SlurmJobId)


@dataclass(frozen=True)
class Event:
    """Something that happened to a job at the Unix time `time`. `summary` says what, on one line."""

    kind: Kind
    id: str
    time: float
    summary: str
    job: JobName
    run_id: str | None
    run: RunInfo | None
    attempt: int
    finding: Finding | None = None
    ending: JobResult | None = None  # if this is the end, or the failure that ends the job
    is_requeued: bool = False

    def to_json(self, dropped: int = 0) -> dict[str, Any]:
        """`dropped` is the number of earlier events that this receiver has missed."""
        finding, run, ending = self.finding, self.run, self.ending
        return {
            "format": FORMAT,
            "event": self.kind,
            "id": self.id,
            "time": round(self.time, 3),
            "script": self.job.script,
            "run_id": self.run_id,
            "job_id": (run and run.job_id) or None,
            "slurm_job_id": self.job.slurm_job.shown,
            "slurm_requeues": self.job.slurm_job.requeues,
            "attempt": self.attempt,
            "world_size": run and run.world_size,
            "nnodes": run and run.nnodes,
            "outcome": ending and ending.outcome,
            "exit_code": ending and ending.exit_code,
            "requeued": self.is_requeued,
            "code": finding and finding.code,
            "message": finding and finding.message,
            "fix": finding and finding.fix,
            "ranks": list(finding.ranks) if finding else [],
            "hosts": list(finding.hosts) if finding else [],
            "locations": [asdict(location) for location in finding.locations] if finding else [],
            "dropped": dropped,
            "summary": self.summary,
            "text": _slack_text(self),
        }

    def encode(self, dropped: int = 0) -> bytes:
        """One line of JSON."""
        return json.dumps(self.to_json(dropped)).encode() + b"\n"


class EventStream:
    """Calls `emit` with each new event. `scrub` masks the secrets in a text.

    The same facts arrive several times: from each node, and again in each later report. Warnings that come
    before the start are held until then, so that they can name the run.
    """

    def __init__(self, job: JobName, scrub: Callable[[str], str], emit: Callable[[Event], None]) -> None:
        self._scrub, self._emit = scrub, emit
        self._job = replace(job, script=self._clean(job.script))
        self._run: RunInfo | None = None
        self._run_id: str | None = None
        self._attempt = 0
        self._has_started = self._is_requeued = False
        self._early_warnings: list[Finding] = []
        self._warned: set[Finding] = set()
        self._incidents: dict[int, Incident] = {}  # by attempt

    def begin(self, report: Report) -> None:
        self.note_incidents(report.incidents)
        is_restart, self._has_started = self._has_started, True
        if is_restart:
            self._warn_of(report.findings)
        self._follow(report)
        size = ""
        if run := report.run:
            size = f" with {count(run.world_size, 'rank')} on {run.hosts}"
        if not is_restart:
            self._tell("start", f"started{size}")
            self._warn_of(report.findings)
        elif incident := self._incidents.get(report.restarts - 1):
            change = incident.action.removeprefix("restarted")  # such as " without gpu-02"
            self._tell("restart", f"restarted{size}{change and f',{change}'}", incident.cause)
        else:
            self._tell("restart", f"restarted{size}, since its nodes changed")

    def warn(self, finding: Finding) -> None:
        if self._has_started:
            self._warn_once(finding)
        else:
            self._early_warnings.append(finding)

    def note_incidents(self, incidents: Iterable[Incident]) -> None:
        for incident in incidents if self._has_started else ():
            is_new = incident.attempt not in self._incidents
            self._incidents[incident.attempt] = incident
            if is_new:
                self._tell("failure", f"failed, and will restart: {_cite(incident.cause)}", incident.cause)

    def end(self, report: Report, run_id: str) -> None:
        """`run_id` names the run directory, which a job has even if its nodes never met."""
        ending = report.ending
        self.note_incidents(report.incidents)
        self._is_requeued = is_requeued(report.findings)
        self._run_id = self._run_id or run_id or None
        self._follow(report)
        # A node that speaks for a lost coordinator does not repeat the warnings that have been sent.
        self._warn_of(report.findings if self._has_started or ending.outcome != "host-lost" else ())
        cause = None if ending.outcome == "ok" else next(iter(report.findings), None)
        if ending.outcome not in ("ok", "interrupted"):
            what = "cannot start" if ending.outcome == "refused" else "cannot go on"
            self._tell("failure", f"{what}: {_cite(cause)}" if cause else what, cause, ending)
        # A job that saved its state and exited with 0 has not finished.
        words = ["exited" if self._is_requeued and ending.outcome == "ok" else _ENDINGS[ending.outcome]]
        if ending.exit_code:
            words.append(f"with exit code {ending.exit_code}")
        if report.restarts:
            words.append(f"after {count(report.restarts, 'restart')}")
        if self._is_requeued:
            words.append("and is requeued")
        self._tell("end", " ".join(words) + (f": {_cite(cause)}" if cause else ""), cause, ending)

    def _follow(self, report: Report) -> None:
        self._attempt = max(self._attempt, report.restarts)
        if report.run:
            self._run, self._run_id = report.run, report.run.id

    def _warn_of(self, findings: Iterable[Finding]) -> None:
        early, self._early_warnings = self._early_warnings, []
        for finding in (*early, *findings):
            if finding.severity == "warning" and not self._repeats_a_failure(finding):
                self._warn_once(finding)

    def _repeats_a_failure(self, finding: Finding) -> bool:
        """A report keeps the cause of each restart as a warning."""
        causes = (incident.cause for incident in self._incidents.values())
        return any(each.code == finding.code and each.headline in finding.message for each in causes)

    def _warn_once(self, finding: Finding) -> None:
        if finding not in self._warned:
            self._warned.add(finding)
            self._tell("warning", f"has a warning: {_cite(finding)}", finding)

    def _tell(
        self, kind: Kind, predicate: str, finding: Finding | None = None, ending: JobResult | None = None
    ) -> None:
        summary = " ".join(self._clean(f"{self._job.script} {predicate}").split())
        if finding:
            finding = replace(
                finding,
                message=self._clean(finding.message),
                fix=self._clean(finding.fix),
                locations=tuple(replace(each, file=self._clean(each.file)) for each in finding.locations),
            )
        job = self._job, self._run_id, self._run, self._attempt
        summary = _shorten(summary, _LONGEST_SUMMARY)
        self._emit(
            Event(kind, os.urandom(8).hex(), time.time(), summary, *job, finding, ending, self._is_requeued)
        )

    def _clean(self, text: str) -> str:
        """The text is shortened last, since half a secret is not recognised."""
        return _shorten(self._scrub(_UNPRINTABLE.sub("", text)), _LONGEST_MESSAGE)


def _cite(finding: Finding) -> str:
    return f"{finding.headline} [{finding.code}]"


def _shorten(text: str, limit: int) -> str:
    """Keeps both ends, since a traceback's last line matters as much as its first."""
    half = (limit - len(_CUT)) // 2
    return text if len(text) <= limit else f"{text[:half]}{_CUT}{text[-half:]}"


# The `text` of an event, in Slack's markup.


def _slack_text(event: Event) -> str:
    lines = [_for_slack(event.summary, _LONGEST_SUMMARY)]
    if event.finding and event.kind in ("warning", "failure"):  # the other kinds only refer to a failure
        if details := event.finding.message.partition("\n")[2].strip("\n"):
            lines.append(f"```\n{_for_slack(details, _LONGEST_DETAILS)}\n```")
        if event.finding.fix:
            lines.append(f"Fix: {_for_slack(event.finding.fix, _LONGEST_FIX)}")
    footer = [f"run {event.run_id}"] if event.run_id else []
    if event.job.slurm_job.shown:
        footer.append(f"SLURM job {event.job.slurm_job}")
    if event.attempt:
        footer.append(f"attempt {event.attempt}")
    if footer:
        lines.append(f"({_for_slack(', '.join(footer), _LONGEST_FOOTER)})")
    return "\n".join(lines)


def _for_slack(text: str, limit: int) -> str:
    """Escapes text so that it cannot mention anyone, disguise a link or end a code block."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Mattermost and Discord take the same messages, and need no brackets for a mention.
    text = re.sub(r"(?i)(?<=@)(?=channel|here|everyone|all)|(?<=``)(?=`)", _ZERO_WIDTH_SPACE, text)
    if len(text) <= limit:
        return text
    half = (limit - len(_CUT)) // 2
    # Half an escape would be shown as it is.
    return re.sub(r"&[a-z]*\Z", "", text[:half]) + _CUT + re.sub(r"\A[a-z]{0,3};", "", text[-half:])
