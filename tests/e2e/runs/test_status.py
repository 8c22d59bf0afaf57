"""`rankrun status` asks a live job where its ranks are, and recognises a dead one."""

import json
import os
import signal
import sys
import time
from dataclasses import replace

import pytest

from harness import eventually
from rankrun.cli import status as status_command
from rankrun.core.status_view import StatusView
from rankrun.runs import status as runs_status

LAUNCHER = """
from rankrun.core.report import JobResult, Report
from rankrun.runs.directory import RunDirectory
RunDirectory(os.environ, "train.py").begin(Report(JobResult("ok", 0), ()))
idle()
"""


@pytest.fixture
def quick_status(runs, monkeypatch, capsys):
    """Runs the command in this process, so that it need not wait for a launcher that does not answer."""
    monkeypatch.setenv("RANKRUN_STATE_DIR", runs.environ["RANKRUN_STATE_DIR"])
    monkeypatch.setattr(runs_status, "REPLY_SECONDS", 0.1)

    def status():
        assert status_command.status({}, ()) == 0
        return capsys.readouterr().out

    return status


def move_to_another_host(directory):
    (launcher,) = directory.glob("launcher-*")
    launcher.write_text(json.dumps({"host": "far", "pid": 1, "pid_space": "other", "birth": "1"}))
    return launcher


def test_it_shows_each_lane_and_the_straggler(lab, runs):
    run_id = runs.live().id
    out = lab.run("status").out
    assert f"run {run_id} is live" in out
    assert out.index("* rank 0 (gpu-01) in broadcast") < out.index("ranks 1-15 (gpu-[01-02]) in all_reduce")
    assert "dist.broadcast(loss)" in out
    assert " torch/distributed/distributed_c10d.py:2810 in broadcast" in out
    assert "c10d_logger" not in out
    assert "Straggler: rank 5" in out
    document = json.loads(lab.run(f"status {run_id[-6:]} --json --html page.html").out)
    assert (document["state"], document["fresh"], document["exit_code"]) == ("live", True, None)
    assert [lane["ranks"] for lane in document["scene"]["lanes"]] == ["1-15", "0"]
    assert "<title>live: train.py" in (lab.folder / "page.html").read_text()


def test_it_prefers_a_run_from_this_directory(lab, runs, monkeypatch):
    here = runs.live().id
    monkeypatch.chdir(runs.directory)
    newer = runs.live().id
    runs.ended()
    out = lab.run("status").out
    assert out.startswith(f"run {here} ")
    assert f"also live: {newer}" in out
    assert lab.run("status", cwd="/").out.startswith(f"run {newer} ")


def test_with_none_live_it_says_how_the_last_ended(lab, runs):
    assert "No run is live" in lab.run("status").out
    assert json.loads(lab.run("status --json").out)["state"] == "none"
    runs.ended()
    out = lab.run("status").out
    assert "No run is live" in out
    assert "diverged (exit 70)" in out


def test_a_job_with_no_watch(lab, runs):
    runs.live(StatusView(time.time(), ()))
    assert "--no-watch" in lab.run("status").out


def test_an_old_status_view_is_shown_as_old(runs, quick_status):
    directory = runs.begun()
    assert "did not answer, so" in quick_status()
    directory.show(replace(runs.status_view, taken=time.time() - 600))
    assert "where the ranks were 10 min ago" in quick_status()


def test_a_killed_launcher_is_dead_even_before_it_is_reaped(lab, runs):
    lab.script(LAUNCHER)
    launcher = lab.start("job.py", command=(sys.executable,))
    lab.wait_until_idle(1)
    launcher.signal(signal.SIGKILL)
    os.waitid(os.P_PID, launcher.process.pid, os.WEXITED | os.WNOWAIT)
    assert json.loads(lab.run("status --json").out)["state"] == "dead"
    launcher.ends(-signal.SIGKILL)
    assert "is dead" in lab.run("explain").out


def test_a_pid_that_was_used_again_is_not_the_launcher(runs, quick_status):
    (launcher,) = (runs.directory / runs.begun().id).glob("launcher-*")
    launcher.write_text(json.dumps({**json.loads(launcher.read_text()), "birth": "1"}))
    assert "is dead" in quick_status()


def test_on_another_host_the_heartbeat_decides(runs, quick_status):
    directory = runs.begun()
    os.utime(move_to_another_host(runs.directory / directory.id), (time.time() - 600,) * 2)
    assert "is dead, or suspended" in quick_status()
    directory.status_view_wanted()
    assert f"run {directory.id} is live" in quick_status()


def test_an_answer_outweighs_a_clock_that_is_behind(lab, runs, monkeypatch):
    launcher = move_to_another_host(runs.directory / runs.live().id)
    set_time = os.utime
    monkeypatch.setattr(os, "utime", lambda path: set_time(path, (time.time() - 600,) * 2))
    os.utime(launcher)
    assert json.loads(lab.run("status --json").out)["state"] == "live"


def test_it_fits_a_screen_at_any_size(lab, runs):
    usual, odd = runs.status_view.lanes
    lanes = [replace(usual, ranks=str(n), doing=f"{n} " * 200, stack=usual.stack * 9) for n in range(1, 500)]
    runs.live(replace(runs.status_view, lanes=(*lanes, odd)), command="train.py " + "x" * 5000)
    lines = lab.run("status").out.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 160
    assert lines[3].startswith("* rank 0 ")
    assert "494 more places" in "".join(lines)


def test_lanes_that_differ_only_in_their_steps_are_merged(lab, runs):
    usual = runs.status_view.lanes[0]
    lanes = [replace(usual, ranks=f"{8 * n}-{8 * n + 7}", hosts=f"gpu{n:02}") for n in range(64)]
    runs.live(replace(runs.status_view, lanes=tuple(lanes)))
    assert "ranks 0-511 (gpu[00-63]) in all_reduce" in lab.run("status").out


def test_it_starts_without_the_launcher(lab):
    job = lab.run("status", command=(sys.executable, "-X", "importtime", "-m", "rankrun"))
    assert "rankrun.launch" not in job.err.split()
    assert "rankrun status" in lab.run("--help").out


def test_a_watch_appends_to_a_pipe_and_ends_with_the_job(lab):
    lab.script("touch('idle0'); wait_for('go'); sys.exit(3)")
    job = lab.start("job.py")
    lab.wait_until_idle(1)
    eventually(lambda: list(lab.folder.glob(".state/runs/*/run.json")), job.__repr__)
    watch = lab.start("status --watch")
    eventually(lambda: " is live" in watch.out, watch.__repr__)
    lab.write("go", "")
    job.ends(3)
    assert "failed (exit 3)" in watch.ends().out.rpartition("--- ")[2]
    assert "\x1b" not in watch.out


def test_a_watch_redraws_within_a_terminal_and_ctrl_c_ends_it_quietly(lab, runs):
    runs.live()
    screen, terminal = os.openpty()
    watch = lab.start("status --watch", stdout=terminal, env={"LINES": "8", "COLUMNS": "100"})
    os.close(terminal)
    drawn = b""
    while drawn.count(b"\x1b[H") < 2:
        drawn += os.read(screen, 4096)
    watch.signal(signal.SIGINT)
    assert watch.ends(130).err.strip() == ""
    os.close(screen)
    lines = drawn.split(b"\x1b[H")[1].decode().splitlines()
    assert len(lines) == 7
    assert lines[3].startswith("* rank 0")
    assert lines[-1].endswith("more lines")
