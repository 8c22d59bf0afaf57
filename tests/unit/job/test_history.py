import itertools
import time

import pytest

from rankrun.core.progress import TrainingProgress
from rankrun.job.history import History
from rankrun_preflight.findings import Finding

CAUSE = Finding("rank-exited", "error", "")


@pytest.fixture
def history(monkeypatch):
    """Each reading of the clock is one second after the last."""
    monkeypatch.setattr(time, "time", itertools.count(1000).__next__)
    return History(lambda metrics: None)


def restart(history, is_stall=False):
    history.end_attempt()
    history.record_failure(len(history.incidents), CAUSE, is_stall)
    history.record_restart("restarted")
    history.begin_attempt()


def test_an_incident_lasts_from_the_last_collective_to_the_next(history):
    history.begin_attempt()
    history.record_progress(TrainingProgress(5, 10, 20))
    restart(history)
    assert history.incidents[0].resumed is None
    history.record_progress(TrainingProgress(1, 30, 30))
    history.record_progress(TrainingProgress(2, 30, 40))
    assert [(each.began, each.resumed, each.action) for each in history.incidents] == [(20, 30, "restarted")]


def test_an_attempt_without_progress_is_lost_whole_and_counted_once(history):
    history.begin_attempt()
    history.record_progress(TrainingProgress(5, 10, 20))
    restart(history)
    restart(history)
    assert history.incidents[0].resumed == history.incidents[1].began


@pytest.mark.parametrize("is_stall", [False, True])
def test_a_job_without_collectives_works_until_it_fails_unless_it_stalls(history, is_stall):
    history.begin_attempt()
    restart(history, is_stall)
    (incident,) = history.incidents
    assert (incident.began == 1000) == is_stall
    assert incident.resumed > incident.began


def test_a_failure_that_no_restart_follows_is_no_incident(history):
    history.begin_attempt()
    history.record_failure(0, CAUSE, False)
    history.end_job()
    assert history.incidents == []
