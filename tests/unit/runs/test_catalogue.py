"""A run is found by its SLURM job id, and `rankrun runs` lists whatever can be read."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from harness import ROOT
from rankrun.cli.completion import suggestions
from rankrun.cli.explain import explain
from rankrun.cli.runs import runs as list_runs
from rankrun.cli.status import status
from rankrun.core.report import JobResult, UsageError
from rankrun.runs import follow
from rankrun.runs import status as answers
from rankrun.runs.layout import RUN_ID, new_run_id

JSON = {"json": ["true"]}
WATCH = {"watch": ["true"]}


@pytest.fixture
def ask(runs, monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""
    monkeypatch.setenv("RANKRUN_STATE_DIR", runs.environ["RANKRUN_STATE_DIR"])
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)

    def ask(command, *words, **raw):
        assert command(raw, words) == 0
        return capsys.readouterr()

    return ask


def in_job(runs, job, start=None, **variables):
    """Makes an ended run, or with `start` another kind, in a SLURM job."""
    outside = runs.environ
    runs.environ = {**outside, **{f"SLURM_{k}": str(v) for k, v in {"JOB_ID": job, **variables}.items()}}
    directory = (start or runs.ended)()
    runs.environ = outside
    return directory


@pytest.mark.parametrize("command", [explain, status])
def test_the_latest_run_of_a_job_is_taken_and_the_others_are_named(runs, ask, command):
    first, second = in_job(runs, 4821).id, in_job(runs, 4821, RESTART_COUNT=1).id
    in_job(runs, 48210)
    out = ask(command, "4821").out
    assert out.startswith(f"run {second} ended")
    assert "SLURM job 4821 (requeue 1)" in out
    assert first in out.partition("Other runs of SLURM job 4821")[2]
    assert json.loads(ask(command, "4821", **JSON).out)["other_runs"] == [first]
    with pytest.raises(UsageError, match="no run in"):
        ask(command, "4822")


def test_a_task_of_an_array_has_two_ids(runs, ask):
    four, five = (in_job(runs, raw, ARRAY_JOB_ID=900, ARRAY_TASK_ID=n).id for raw, n in ((905, 4), (906, 5)))
    for name, run_id in (("900_4", four), ("905", four), ("900", five)):
        assert ask(explain, name).out.startswith(f"run {run_id} ")
    assert four in ask(explain, "900").out
    assert suggestions(["explain"], "90") == ["900_4", "900_5"]


def test_part_of_a_run_id_comes_first_unless_it_is_ambiguous(runs, ask):
    old = runs.ended(runs.report("20260113-000000-ab4821")).id
    of_4821, of_2026 = in_job(runs, 4821).id, in_job(runs, 2026).id
    out = ask(explain, "4821").out
    assert out.startswith(f"run {old} ")
    assert of_4821 in out
    assert ask(explain, "2026").out.startswith(f"run {of_2026} ")


def test_no_new_run_id_ends_like_a_job_id():
    assert all(RUN_ID.fullmatch(each := new_run_id()) and each[-1].isalpha() for _ in range(200))


def test_a_file_comes_first_where_it_can_be_read(runs, ask, scratch):
    run_id = in_job(runs, 4821).id
    scratch.write("4821/job.log", "step 1\n")
    out, err = ask(explain, "4821")
    assert "Nothing was recognised in 4821" in out
    assert f"rankrun explain {run_id}" in err
    assert ask(status, "4821").out.startswith(f"run {run_id} ")


def test_malformed_variables_are_ignored(runs, ask):
    in_job(runs, "\x1b[2J")
    in_job(runs, 7, ARRAY_JOB_ID="", ARRAY_TASK_ID=1, RESTART_COUNT="many")
    listed = json.loads(ask(list_runs, **JSON).out)["runs"]
    assert [(run["slurm_job_id"], run["slurm_requeues"]) for run in listed] == [("7", 0), (None, 0)]


def test_plain_explain_mentions_only_newer_runs_from_elsewhere(runs, ask, scratch, monkeypatch):
    def elsewhere(start):
        monkeypatch.chdir(runs.directory.parent.parent.parent)
        run_id = start().id
        monkeypatch.chdir(scratch.folder)
        return run_id

    older, still_live, here = elsewhere(runs.ended), elsewhere(runs.begun), runs.ended().id
    newer = elsewhere(runs.ended)
    out = ask(explain).out
    assert out.startswith(f"run {here} ")
    assert older not in out
    assert json.loads(ask(explain, **JSON).out)["newer_runs"] == [newer, still_live]
    assert newer in out.partition("Newer runs from other directories")[2]
    assert newer not in ask(explain, here).out


def test_explain_shows_where_an_interrupted_run_was(runs, ask):
    def interrupted():
        return replace(runs.report(), ending=JobResult.interrupted(15, "gpu-01"))

    assert "dist.broadcast(loss)" in ask(explain, runs.ended(interrupted()).id).out
    assert "not recorded where the ranks were" in ask(explain, runs.ended(interrupted(), None).id).out


def test_the_list_has_every_kind_of_run(runs, ask):
    assert "has no record of a run" in ask(list_runs).out
    failed = in_job(runs, 4821, lambda: runs.ended(replace(runs.report(), restarts=2))).id
    ok = runs.ended(runs.report(cause=None), command="a\x1b]0;title\x07\nb " + "x" * 500).id
    dead, live = runs.begun().id, runs.begun().id
    next((runs.directory / dead).glob("launcher-*")).unlink()
    heading, *lines = ask(list_runs).out.splitlines()
    assert heading.split() == "RUN STARTED DURATION OUTCOME CAUSE RESTARTS SLURM JOB COMMAND".split()
    assert [(line.split()[0], line.split()[6:10]) for line in lines] == [
        (live, ["live", "-", "-", "-"]),
        (dead, ["dead", "-", "-", "-"]),
        (ok, ["ok", "-", "-", "-"]),
        (failed, ["diverged", "collective-mismatch", "2", "4821"]),
    ]
    assert all(line.isprintable() and len(line) < 170 for line in lines)
    last = json.loads(ask(list_runs, **JSON).out)["runs"][-1]
    assert (last["state"], last["exit_code"], last["cause"]["hosts"]) == ("ended", 70, ["gpu-01"])


def test_the_limit_hides_no_live_run(runs, ask):
    live, _, newest = runs.begun().id, runs.ended(), runs.ended().id
    out, err = ask(list_runs, limit=["1"])
    assert [line.split()[0] for line in out.splitlines()[1:]] == [newest, live]
    assert "not shown: 1 older run" in err


def test_old_damaged_and_newer_directories_do_not_spoil_the_list(runs, ask):
    runs.report()  # the sample has the first id
    damaged, newer, no_report = (runs.ended().id for _ in range(3))
    (runs.directory / damaged / "run.json").write_text("{")
    (runs.directory / newer / "run.json").write_text('{"format": 2}')
    (runs.directory / no_report / "report.json").write_text("[]")
    (runs.directory / "20260101-000000-aaaaaa").touch()
    shutil.copytree(ROOT / "tests/e2e/runs/data/format-1", runs.directory / "20260114-000001-abc001")
    out, err = ask(list_runs)
    _, first, second = out.splitlines()
    assert {no_report, "unreadable"} <= set(first.split())
    assert {"diverged", "collective-mismatch", "/home/ada/project"} <= set(second.split())
    assert "skipping 2 unreadable runs" in err
    assert json.loads(ask(list_runs, **JSON).out)["unreadable"] == [newer, damaged]


@pytest.fixture
def watch(runs, ask, scratch, monkeypatch):
    """Watches with a squeue that prints the file `state`. Each pause carries out the next of the `events`."""
    scratch.write("bin/squeue", "#!/bin/sh\ncat state\n", executable=True)
    monkeypatch.setenv("PATH", f"{scratch.folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr(answers, "REPLY_SECONDS", 0)

    def watch(*words, events=(), **raw):
        remaining = list(events)
        monkeypatch.setattr(follow, "time", type("Clock", (), {"sleep": lambda _: remaining.pop(0)()}))
        out = ask(status, *words, **WATCH, **raw).out
        assert not remaining
        return out

    return watch


def test_a_watch_stays_with_its_run_until_it_ends(runs, watch, scratch):
    assert "No run is live" in watch()
    report = runs.report()
    directory = runs.begun(report)
    out = watch(events=[runs.begun, lambda: directory.end(report)], html=["page.html"], **JSON)
    documents = [json.loads(line) for line in out.splitlines()]
    assert [document["state"] for document in documents] == ["live", "live", "ended"]
    assert {document["launch"]["id"] for document in documents} == {directory.id}
    assert "<title>diverged" in (scratch.folder / "page.html").read_text()


def test_a_watch_follows_a_slurm_job_through_the_queue_and_a_requeue(runs, watch, scratch):
    started = []

    def start():
        started.append(in_job(runs, 4821, runs.begun, RESTART_COUNT=len(started)))

    def end(state):
        started[-1].end(runs.report(started[-1].id))
        scratch.write("state", state)

    scratch.write("state", "PENDING\n")
    out = watch("4821", events=[start, lambda: end("COMPLETING\n"), start, lambda: end("")], **JSON)
    assert [(each["state"], each.get("slurm_state")) for each in map(json.loads, out.splitlines())] == [
        ("none", "PENDING"),
        ("live", None),
        ("ended", "COMPLETING"),
        ("live", None),
        ("ended", None),
    ]
    with pytest.raises(UsageError, match="no run in"):
        watch("4822")


def test_a_watch_does_not_wait_for_a_job_that_was_not_named_or_that_it_runs_in(
    runs, watch, scratch, monkeypatch
):
    run_id = in_job(runs, 4821).id
    scratch.write("state", "RUNNING\n")
    assert "Waiting" not in watch(run_id) + watch()
    monkeypatch.setenv("SLURM_JOB_ID", "4821")
    assert watch("4821").startswith(f"run {run_id} ended")
