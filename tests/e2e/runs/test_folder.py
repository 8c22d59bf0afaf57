"""A run leaves a small private folder, old ones go, and none of it can cost a job."""

import errno
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rankrun.core.report import Ending, Report
from rankrun.runs import directory
from rankrun.runs.catalogue import StoredRun
from rankrun.runs.directory import RunFolder
from rankrun.runs.layout import RUN_ID

DAY = 86400


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_a_run_leaves_its_report_and_status_view_in_private(runs):
    RunFolder(runs.environ, "train.py").show(runs.status_view)
    assert not runs.folder.parent.exists()
    report = runs.report()
    folder = runs.folder / runs.ended(report).id
    assert folder.name == report.run.id
    assert sorted(os.listdir(folder)) == ["report.json", "run.json", "scene.json"]
    assert json.loads((folder / "report.json").read_text()) == json.loads(json.dumps(report.to_json()))
    assert StoredRun.open(str(folder)).status_view() == runs.status_view
    assert {path.stat().st_mode & 0o077 for path in [runs.folder.parent, *runs.folder.parent.rglob("*")]} == {
        0
    }


def test_a_refusal_gets_an_id(runs):
    folder = RunFolder(runs.environ, "train.py")
    folder.end(Report(Ending.refused(), ()))
    assert RUN_ID.fullmatch(folder.id)
    assert StoredRun.open(str(runs.folder / folder.id)).report()[1].outcome == "refused"


def test_each_request_is_seen_once(runs):
    folder = runs.begun()
    assert not folder.status_view_wanted()
    for token in "ab":
        (runs.folder / folder.id / "request").write_text(token)
        assert [folder.status_view_wanted(), folder.status_view_wanted()] == [True, False]


def test_a_restart_drops_the_old_status_view(runs):
    report = runs.report()
    folder = runs.begun(report)
    folder.show(runs.status_view)
    folder.begin(replace(report, restarts=1))
    run = StoredRun.open(str(runs.folder / folder.id))
    assert (run.state, run.status_view(), run.report()[1].run.restarts) == ("live", None, 1)


@pytest.mark.parametrize("home", ["file", "relative"])
def test_a_useless_home_costs_nothing(lab, home):
    homes = {"file": str(lab.write("file", "")), "relative": "home"}
    job = lab.run("--no-python true", env={"HOME": homes[home], "RANKRUN_STATE_DIR": ""})
    assert [message.split()[0] for message in job.messages] == ["starting"]


def test_a_full_disk_keeps_no_half_written_file(runs, lab, monkeypatch):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", no_space)
    folder = RunFolder({"HOME": str(lab.folder)}, "train.py")
    for write in (folder.begin, folder.end):
        with pytest.raises(OSError, match="No space"):
            write(runs.report())
    assert folder.id == ""
    assert not list(lab.folder.rglob("*.part"))


def test_launchers_may_share_a_run(runs):
    report = runs.report()
    path = str(runs.folder / runs.ended(report).id)

    def write_and_read(_):
        runs.ended(report)
        run = StoredRun.open(path)
        return run.status_view() == runs.status_view and run.report()[1].run.id

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {report.run.id}
    assert StoredRun.open(path).state == "ended"


def test_the_runs_that_ended_first_are_pruned(runs, monkeypatch):
    monkeypatch.setattr(directory, "MAX_RUNS", 3)
    long, first, second = (runs.ended().id for _ in range(3))
    age(runs.folder / first, 2 * DAY)
    age(runs.folder / second, DAY)
    newest = runs.begun().id
    assert sorted(os.listdir(runs.folder)) == [long, second, newest]


def test_pruning_spares_what_is_live_or_not_ours(runs, lab, monkeypatch):
    def elsewhere(silence):
        folder = runs.folder / runs.begun().id
        (launcher,) = folder.glob("launcher-*")
        launcher.write_text(json.dumps({"host": "far", "pid": 1, "pid_space": "other", "birth": "1"}))
        age(launcher, silence)
        return folder.name

    live, suspended, gone = runs.begun().id, elsewhere(DAY), elsewhere(30 * DAY)
    annotated, newer, damaged, moved = (runs.ended().id for _ in range(4))
    (runs.folder / annotated / "notes.txt").touch()
    (runs.folder / newer / "run.json").write_text('{"format": 2}')
    (runs.folder / damaged / "run.json").write_text("{")
    (runs.folder / moved).rename(lab.folder / "kept")
    (runs.folder / moved).symlink_to(lab.folder / "kept")
    lab.write(".state/runs/mine/report.json", "{}")
    for folder in runs.folder.iterdir():
        age(folder, 40 * DAY)
    before = set(os.listdir(runs.folder))
    monkeypatch.setattr(directory, "MAX_RUNS", 1)
    runs.begun()
    assert before - set(os.listdir(runs.folder)) == {gone, damaged}
    assert all((runs.folder / name / "report.json").exists() for name in (live, suspended, annotated, moved))
