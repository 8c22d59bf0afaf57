"""The time that incidents cost, and how it reads on the console and in a stored run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.runs import CAUSE
from rankrun.core.progress import TrainingProgress
from rankrun.core.report import Incident, JobMetrics, write_json
from rankrun.ranks.output.reporter import Reporter
from rankrun.runs import status
from rankrun.runs.catalogue import StoredRun
from rankrun.runs.incidents import Downtime, summary
from rankrun.runs.text import exact_duration


def incidents(*times, cause=CAUSE):
    return tuple(Incident(n, cause, began, resumed, "restarted") for n, (began, resumed) in enumerate(times))


@pytest.mark.parametrize(
    ("times", "until", "headline"),
    [
        (
            [(100, 130), (500, 570)],
            1000,
            "2 incidents; time lost: 1 min 40 s, 10.0% of the run's 16 min 40 s",
        ),
        ([(100, None)], 145, "1 incident; time lost: up to 45 s"),
        ([(100, None), (110, 130)], 1000, "2 incidents; time lost: up to 30 s"),
        ([(100, 130), (110, 130)], 1000, "2 incidents; time lost: 30 s, 3.0% of the run's 16 min 40 s"),
        ([(100, None)], 90, "1 incident; time lost: up to 0.0 s"),
        ([(100, 130)], None, "1 incident; time lost: 30 s"),
        ([(100, 130), (500, None)], None, "2 incidents; time lost before the last: 30 s"),
        ([(100, None)], None, "1 incident"),
    ],
)
def test_the_time_lost(times, until, headline):
    assert Downtime.of(incidents(*times), 0, until).headline == headline


@given(st.lists(st.tuples(st.integers(0, 100), st.none() | st.integers(0, 100)), min_size=1))
def test_no_second_counts_twice(times):
    times.sort(key=lambda each: each[0])
    assert 0 <= Downtime.of(incidents(*times), 0, 100).total <= 100 - times[0][0]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0.0 s"), (2.34, "2.3 s"), (59.7, "1 min 0 s"), (11520, "3 h 12 min"), (180000, "2 d 2 h")],
)
def test_durations(seconds, text):
    assert exact_duration(seconds) == text


def test_each_incident_has_its_cause_hosts_action_and_cost():
    incident = Incident(0, CAUSE, 100, 141, "restarted with gpu-09\x1b[2J in place of gpu-01")
    text = summary(Downtime.of([incident], 0, 1000), "--html")
    assert "41 s  gpu-01  deadlock after 3.1 s" in text
    assert "[collective-mismatch]" in text
    assert "restarted with gpu-09 in place of gpu-01" in text
    assert "checkpoint" in text


def test_a_hardware_error_is_called_one():
    cause = replace(CAUSE, message="rank 2 raised\nTraceback\n\nCause: rank 2 hit a GPU hardware error.")
    assert "hardware error" in summary(Downtime.of(incidents((100, 141), cause=cause), 0, 1000), "--html")


def test_hundreds_fit_on_a_screen_with_the_costliest_cause_first():
    many = [Incident(n, replace(CAUSE, hosts=(f"h{n % 50}",)), n, n + 0.1, "restarted") for n in range(500)]
    many.insert(0, Incident(0, replace(CAUSE, code="job-stalled"), -600, -1))
    lines = summary(Downtime.of(many, -1000, 1000), "--html").splitlines()
    assert len(lines) <= 30
    assert lines[0].startswith("501 incidents; time lost: 10 min 49 s")
    assert lines[3].split() == "1 9 min 59 s gpu-01 job-stalled".split()
    assert "  The last 5 follow; --html shows them all." in lines


@pytest.mark.parametrize(
    ("mode", "node_rank", "times"),
    [("job", None, 1), ("node", 0, 1), ("node", 1, 0), ("start", 0, 1), ("none", 2, 0)],
)
def test_one_console_shows_them_even_if_the_job_ends_ok(runs, mode, node_rank, times):
    said = []
    reporter = Reporter(SimpleNamespace(say=said.append), mode)
    if node_rank is not None:
        reporter.assigned(SimpleNamespace(node=SimpleNamespace(node_rank=node_rank)), ())
    reporter.conclude(runs.report(cause=None), "id")
    assert said == []
    reporter.conclude(replace(runs.report(cause=None), incidents=incidents((1, 31))), "id")
    assert [text.partition(",")[0] for text in said] == ["1 incident; time lost: 30 s"] * times


def test_a_live_run_records_them_only_when_they_change(runs, monkeypatch):
    monkeypatch.setattr(status, "REPLY_SECONDS", 0)
    directory = runs.begun()
    path = runs.directory / directory.id

    def measure(*times):
        directory.measure(JobMetrics(0, TrainingProgress(), incidents(*times)))
        return status.status(StoredRun.open(str(path)), (), was_named=True)

    assert "No progress has been seen since" in "".join(measure((100, None)).paragraphs)
    answer = measure((100, 130))
    assert "1 incident so far; time lost: 30 s" in "".join(answer.paragraphs)
    assert (answer.document["outcome"], answer.document["time_lost"]) == ("unknown", 30)
    (path / "report.json").unlink()
    directory.measure(JobMetrics(1, TrainingProgress(collectives=9), incidents((100, 130))))
    assert not (path / "report.json").exists()


def test_explain_ends_with_them(runs):
    report = replace(runs.report(), incidents=incidents((100, 130)))
    write_json(report.to_json(), "report.json")
    run = StoredRun.open(str(runs.directory / runs.ended(report).id))
    for answer in (status.explain_run(run), status.explain_report("report.json")):
        assert answer.paragraphs[-1].startswith("1 incident; time lost: 30 s")
