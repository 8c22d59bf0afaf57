"""The figures in the metrics file, and how it is written."""

import os
import re
import time
from dataclasses import replace

import pytest

from harness import PATIENCE, eventually
from rankrun.alerts import metrics
from rankrun.alerts.events import JobName
from rankrun.alerts.metrics import JobFigures, MetricsFile
from rankrun.core.progress import TrainingProgress
from rankrun.core.report import Incident, JobMetrics, JobResult, Report, RunInfo
from rankrun_preflight.findings import Finding

JOB = JobName("train.py")
STARTED = Report(JobResult("ok", 0), (), RunInfo("abc", 0, None, 2, 1, "gpu-01"))
CRASH = Finding("rank-raised", "error", "rank 1 raised")


def values(text):
    samples = re.findall(r'(?m)^rankrun_(\w+)\{run_id="abc"(?:,rank="(\d+)")?.*\} (\S+)$', text)
    return {name + rank: float(value) for name, rank, value in samples}


@pytest.fixture
def figures():
    """A job that started at 1000, and had made 50 collectives by 1100."""
    figures = JobFigures(JOB)
    figures.begin(STARTED, 1000)
    figures.measure(JobMetrics(1100, TrainingProgress(50, 1001, 1100, (4.0, 1.0))), 1100)
    return figures


def test_a_healthy_job_has_lost_nothing(figures):
    shown = values(figures.render(1200))
    assert (shown["goodput_ratio"], shown["lost_seconds"], shown["stalled"]) == (1, 0, 0)
    assert (shown["running"], shown["last_progress_timestamp_seconds"]) == (1, 1100)
    assert "exit_code" not in shown


@pytest.mark.parametrize("restart_is_heard_first", [True, False])
def test_counters_go_on_across_a_restart(figures, restart_is_heard_first):
    incident = Incident(0, CRASH, 1100)
    failed = JobMetrics(1110, TrainingProgress(60, 1001, 1100, (5.0, 1.0)), (incident,))
    restarted = replace(STARTED, restarts=1, incidents=(incident,))
    steps = [lambda: figures.begin(restarted, 1110), lambda: figures.measure(failed, 1110)]
    for step in steps if restart_is_heard_first else reversed(steps):
        step()
    assert values(figures.render(1130))["lost_seconds"] == 30
    resumed = (replace(incident, resumed=1150),)
    figures.measure(JobMetrics(1200, TrainingProgress(70, 1150, 1200, (0.5, 2.0)), resumed), 1200)
    shown = values(figures.render(1200))
    assert (shown["progress_collectives_total"], shown["restarts_total"]) == (130, 1)
    assert (shown["rank_wait_seconds_total0"], shown["rank_wait_seconds_total1"]) == (5.5, 3)
    assert (shown["lost_seconds"], shown["goodput_ratio"]) == (50, 0.75)


def test_failures_in_a_row_are_not_counted_twice(figures):
    incidents = (Incident(0, CRASH, 1100), Incident(1, CRASH, 1110, resumed=1140))
    figures.measure(JobMetrics(1200, TrainingProgress(5, 1140, 1200), incidents), 1200)
    assert values(figures.render(1200))["lost_seconds"] == 40


def test_the_coordinators_clock_may_differ(figures):
    figures.measure(JobMetrics(5110, TrainingProgress(), (Incident(0, CRASH, 5100),)), 1110)
    assert values(figures.render(1120))["lost_seconds"] == 20


def test_goodput_falls_during_a_stall_and_keeps_its_cost(figures):
    figures.warn(Finding("job-stalled", "warning", "no progress"), 1160)
    shown = values(figures.render(1200))
    assert (shown["stalled"], shown["goodput_ratio"]) == (1, 0.5)
    figures.measure(JobMetrics(1200, TrainingProgress(51, 1001, 1200)), 1200)
    shown = values(figures.render(1400))
    assert (shown["stalled"], shown["goodput_ratio"], shown["lost_seconds"]) == (0, 0.75, 0)


def test_the_last_failure_costs_goodput(figures):
    figures.end(replace(STARTED, ending=JobResult("diverged", 70, (CRASH,))), "abc")
    shown = values(figures.render(1200))
    assert (shown["running"], shown["exit_code"], shown["goodput_ratio"]) == (0, 70, 0.5)


def test_prometheus_reads_the_text():
    parser = pytest.importorskip("prometheus_client.parser")
    figures = JobFigures(JobName('a "b"\\n\n\udc80.py'))
    figures.begin(STARTED, 1000)
    text = figures.render(1000).encode().decode()
    families = {family.name: family for family in parser.text_string_to_metric_families(text)}
    assert families["rankrun_info"].samples[0].labels["script"] == 'a "b"\\n\n?.py'
    assert families["rankrun_restarts"].type == "counter"
    assert all(family.documentation and family.samples for family in families.values())


def write(path, while_running=lambda: None):
    file, faults = MetricsFile(str(path), JOB), []
    file.open(faults.append)
    file.begin(STARTED)
    while_running()
    file.end(STARTED)
    file.close(time.monotonic() + PATIENCE)
    return faults


def test_the_file_is_readable_by_others_and_a_link_stays(tmp_path):
    (link := tmp_path / "link.prom").symlink_to(target := tmp_path / "new/job.prom")
    umask = os.umask(0o077)
    try:
        assert write(link) == []
    finally:
        os.umask(umask)
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o644)
    assert (values(target.read_text())["exit_code"], os.listdir(target.parent)) == (0, ["job.prom"])


def test_the_file_stays_fresh_when_nothing_happens(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "_REFRESH_SECONDS", 0.01)
    path, versions = tmp_path / "job.prom", set()

    def has_changed():
        if path.exists():
            versions.add(values(path.read_text())["updated_timestamp_seconds"])
        return len(versions) > 2

    assert write(path, lambda: eventually(has_changed)) == []


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(log := tmp_path / "log", "w") as stream:
        for path in (pipe, tmp_path, f"/dev/fd/{stream.fileno()}"):
            (fault,) = write(path)
            assert fault.endswith("it is not a regular file")
    assert (pipe.is_fifo(), log.read_text()) == (True, "")
