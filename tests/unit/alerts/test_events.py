"""Which events a run gives, and how they read."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.alerts.events import EventStream, JobName
from rankrun.core.report import Incident, JobResult, Report, RunInfo
from rankrun.runs.layout import SlurmJobId
from rankrun_preflight.findings import CheckResult, Finding, Location
from rankrun_preflight.redaction import Redactor

RUN = RunInfo("20260114-093012-4be1c0", 0, None, 4, 2, "gpu-[01-02]", "4715")
ARRAY_TASK = {"SLURM_JOB_ID": "4715", "SLURM_ARRAY_JOB_ID": "4711", "SLURM_ARRAY_TASK_ID": "4"}
CRASH = Finding("rank-raised", "error", "rank 2 raised\nTraceback", "fix it.", (2,), ("gpu-02",))
RISK = Finding("known-issue", "warning", "this version has a bug")
STALL = Finding("straggler", "warning", "rank 1 is slow")
STARTED = Report(JobResult("ok", 0), (CheckResult.of("known-issues", [RISK]),), RUN)


class Stream(EventStream):
    def __init__(self, **secrets):
        self.events = []
        job, scrub = JobName("train.py", SlurmJobId.of(ARRAY_TASK)), Redactor(secrets).scrub
        super().__init__(job, scrub, lambda event: self.events.append(json.loads(event.encode())))

    def told(self, *keys):
        return [tuple(event[key] for key in ("event", "code", *keys)) for event in self.events]


def restarted(incident):
    kept = replace(incident.cause, message=f"attempt 0: {incident.cause.message}", severity="warning", fix="")
    return replace(STARTED, restarts=1, remarks=(kept,), incidents=(incident,))


@pytest.mark.parametrize("incident_comes_first", [True, False])
def test_each_event_is_told_once_and_in_order(incident_comes_first):
    stream, incident = Stream(), Incident(0, CRASH, 1.0, action="restarted with gpu-09 in place of gpu-02")
    stream.begin(STARTED)
    stream.warn(STALL)
    stream.warn(STALL)
    if incident_comes_first:
        stream.note_incidents([incident])
    stream.begin(report := restarted(incident))
    stream.note_incidents([replace(incident, resumed=2.0)])
    stream.end(replace(report, ending=JobResult("failed", 3, (CRASH,)), remarks=(STALL, *report.remarks)), "")
    assert stream.told("attempt", "exit_code") == [
        ("start", None, 0, None),
        ("warning", "known-issue", 0, None),
        ("warning", "straggler", 0, None),
        ("failure", "rank-raised", 0, None),
        ("restart", "rank-raised", 1, None),
        ("failure", "rank-raised", 1, 3),
        ("end", "rank-raised", 1, 3),
    ]
    ids = {(event["run_id"], event["job_id"], event["slurm_job_id"]) for event in stream.events}
    assert ids == {(RUN.id, "4715", "4711_4")}
    assert len({event["id"] for event in stream.events}) == 7
    assert "gpu-09 in place of gpu-02" in stream.events[4]["text"]


def test_a_healthy_job_has_only_a_start_and_an_end():
    stream = Stream()
    stream.begin(report := replace(STARTED, checks=()))
    stream.end(report, RUN.id)
    assert stream.told("outcome") == [("start", None, None), ("end", None, "ok")]


def test_a_job_that_is_requeued_has_not_finished():
    stream = Stream()
    stream.begin(report := replace(STARTED, checks=()))
    stream.end(replace(report, remarks=(Finding("job-requeued", "warning", "requeueing"),)), RUN.id)
    assert stream.told("requeued") == [
        ("start", None, False),
        ("warning", "job-requeued", True),
        ("end", None, True),
    ]
    assert stream.events[-1]["summary"] == "train.py exited and is requeued"


def test_a_warning_before_the_start_names_the_run():
    stream = Stream()
    stream.warn(STALL)
    stream.begin(replace(STARTED, checks=()))
    assert stream.told("run_id") == [("start", None, RUN.id), ("warning", "straggler", RUN.id)]


def test_a_change_of_nodes_is_a_restart_without_a_failure():
    stream = Stream()
    stream.begin(report := replace(STARTED, checks=()))
    stream.begin(replace(report, restarts=1))
    assert stream.told() == [("start", None), ("restart", None)]


def test_a_refusal_names_the_error_of_its_check():
    stream, error = Stream(), Finding("script-missing", "error", "train.py does not exist")
    stream.end(Report(JobResult.refused(), (CheckResult.of("symmetry", [RISK, error]),)), "abc")
    assert stream.told("run_id", "exit_code") == [
        ("warning", "known-issue", "abc", None),
        ("failure", "script-missing", "abc", 78),
        ("end", "script-missing", "abc", 78),
    ]


def test_a_deputy_repeats_nothing_that_the_coordinator_has_told():
    stream, lost = Stream(), JobResult.host_lost(Finding("host-lost", "error", "lost the coordinator"))
    stream.end(replace(restarted(Incident(0, CRASH, 1.0)), ending=lost), "")
    assert stream.told("attempt") == [("failure", "host-lost", 1), ("end", "host-lost", 1)]


def test_secrets_are_masked_before_a_text_is_cut():
    stream, secret = Stream(API_TOKEN="opensesame"), "opensesame"
    stream.begin(replace(STARTED, checks=()))
    locations = (Location(f"/{secret}/a.py", 1),)
    stream.warn(Finding("straggler", "warning", f"{secret}\n{secret * 5000}", secret, locations=locations))
    assert not re.search("open|sesame", json.dumps(stream.events))


PIECES = ["<!channel>", "<@U1>", "<http://a|b>", "@here", "&", "`", "```", "\n", "\x1b[31m", "\udc80", "é"]
HOSTILE = st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 2, 900])), max_size=6).map(
    lambda runs: "".join(piece * count for piece, count in runs)
)


@given(HOSTILE, HOSTILE)
def test_job_text_stays_text_in_slack(message, fix):
    stream = Stream()
    stream.end(Report(JobResult("failed", 1, (replace(CRASH, message=message, fix=fix),)), ()), "abc")
    for text in (event["text"] for event in stream.events):
        assert len(text) < 4000
        assert not re.search(r"[<>\x1b\udc80]|@here|&(?!amp;|lt;|gt;)", text)
        assert text.count("```") in (0, 2)
