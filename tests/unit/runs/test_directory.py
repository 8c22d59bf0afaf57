"""A run leaves a small private directory, old ones are pruned, and none of this can harm a job."""

import errno
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rankrun.core.report import JobResult, Report
from rankrun.runs import directory as directory_module
from rankrun.runs.catalogue import StoredRun
from rankrun.runs.directory import RunDirectory
from rankrun.runs.layout import RUN_ID

DAY = 86400


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_a_run_leaves_its_report_and_status_view_in_private(runs):
    RunDirectory(runs.environ, "train.py").show(runs.status_view)
    assert not runs.directory.parent.exists()
    report = runs.report()
    directory = runs.directory / runs.ended(report).id
    assert directory.name == report.run.id
    assert sorted(os.listdir(directory)) == ["report.json", "run.json", "scene.json"]
    assert json.loads((directory / "report.json").read_text()) == json.loads(json.dumps(report.to_json()))
    assert StoredRun.open(str(directory)).status_view() == runs.status_view
    assert {
        path.stat().st_mode & 0o077 for path in [runs.directory.parent, *runs.directory.parent.rglob("*")]
    } == {0}


def test_a_refusal_gets_an_id(runs):
    directory = RunDirectory(runs.environ, "train.py")
    directory.end(Report(JobResult.refused(), ()))
    assert RUN_ID.fullmatch(directory.id)
    assert StoredRun.open(str(runs.directory / directory.id)).report()[1].outcome == "refused"


def test_each_request_is_seen_once(runs):
    directory = runs.begun()
    assert not directory.status_view_wanted()
    for token in "ab":
        (runs.directory / directory.id / "request").write_text(token)
        assert [directory.status_view_wanted(), directory.status_view_wanted()] == [True, False]


def test_a_restart_drops_the_old_status_view(runs):
    report = runs.report()
    directory = runs.begun(report)
    directory.show(runs.status_view)
    directory.begin(replace(report, restarts=1))
    run = StoredRun.open(str(runs.directory / directory.id))
    assert (run.state, run.status_view(), run.report()[1].run.restarts) == ("live", None, 1)


def test_a_full_disk_keeps_no_half_written_file(runs, scratch, monkeypatch):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", no_space)
    directory = RunDirectory({"HOME": str(scratch.folder)}, "train.py")
    for write in (directory.begin, directory.end):
        with pytest.raises(OSError, match="No space"):
            write(runs.report())
    assert directory.id == ""
    assert not list(scratch.folder.rglob("*.part"))


def test_launchers_may_share_a_run(runs):
    report = runs.report()
    path = str(runs.directory / runs.ended(report).id)

    def write_and_read(_):
        runs.ended(report)
        run = StoredRun.open(path)
        return run.status_view() == runs.status_view and run.report()[1].run.id

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {report.run.id}
    assert StoredRun.open(path).state == "ended"


def test_the_runs_that_ended_first_are_pruned(runs, monkeypatch):
    monkeypatch.setattr(directory_module, "MAX_RUNS", 3)
    long, first, second = (runs.ended().id for _ in range(3))
    age(runs.directory / first, 2 * DAY)
    age(runs.directory / second, DAY)
    newest = runs.begun().id
    assert sorted(os.listdir(runs.directory)) == [long, second, newest]


def test_pruning_spares_what_is_live_or_not_ours(runs, scratch, monkeypatch):
    def elsewhere(silence):
        directory = runs.directory / runs.begun().id
        (launcher,) = directory.glob("launcher-*")
        launcher.write_text(json.dumps({"host": "far", "pid": 1, "pid_space": "other", "birth": "1"}))
        age(launcher, silence)
        return directory.name

    live, suspended, gone = runs.begun().id, elsewhere(DAY), elsewhere(30 * DAY)
    annotated, newer, damaged, moved = (runs.ended().id for _ in range(4))
    (runs.directory / annotated / "notes.txt").touch()
    (runs.directory / newer / "run.json").write_text('{"format": 2}')
    (runs.directory / damaged / "run.json").write_text("{")
    (runs.directory / moved).rename(scratch.folder / "kept")
    (runs.directory / moved).symlink_to(scratch.folder / "kept")
    scratch.write(".state/runs/mine/report.json", "{}")
    for directory in runs.directory.iterdir():
        age(directory, 40 * DAY)
    before = set(os.listdir(runs.directory))
    monkeypatch.setattr(directory_module, "MAX_RUNS", 1)
    runs.begun()
    assert before - set(os.listdir(runs.directory)) == {gone, damaged}
    assert all(
        (runs.directory / name / "report.json").exists() for name in (live, suspended, annotated, moved)
    )


def test_each_kind_of_run_pushes_out_only_its_own(runs, monkeypatch):
    def run(cause, seconds=0):
        path = runs.directory / runs.ended(runs.report(cause=cause)).id / "run.json"
        info = json.loads(path.read_text())
        path.write_text(json.dumps({**info, "started": info["started"] - seconds}))
        return info["id"]

    monkeypatch.setattr(directory_module, "MAX_RUNS", 4)
    long, failed = run(None, seconds=8 * 3600), run(runs.cause)
    quick = [run(None) for _ in range(12)]
    assert sorted(os.listdir(runs.directory)) == [long, failed, *quick[-4:]]
    live = [runs.begun().id for _ in range(6)]
    assert failed in os.listdir(runs.directory)
    crashes = [run(runs.cause) for _ in range(12)]
    assert sorted(os.listdir(runs.directory)) == [long, *quick[-3:], *live, *crashes[-4:]]


def test_a_launch_opens_only_the_runs_that_are_new_to_it(runs, monkeypatch):
    monkeypatch.setattr(directory_module, "MAX_RUNS", 4)
    runs.ended()
    (runs.directory.parent / "run-kinds.json").write_text('{"20260114-000001-abc001": ["damaged"]}')
    previous = [runs.ended().id for _ in range(6)][-1]
    opened, open_run = [], StoredRun.open
    monkeypatch.setattr(StoredRun, "open", lambda path: opened.append(path) or open_run(path))
    runs.ended()
    assert opened == [str(runs.directory / previous)]
    assert len(os.listdir(runs.directory)) == 4


def test_a_warning_is_kept_even_if_the_launcher_is_killed(runs):
    directory, warning = runs.begun(), replace(runs.cause, severity="warning")
    directory.warn(warning)
    directory.warn(warning)
    report = StoredRun.open(str(runs.directory / directory.id)).report()[1]
    assert (report.outcome, report.findings) == ("unknown", (warning,))
