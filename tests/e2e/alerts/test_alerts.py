"""Real jobs tell their receivers, once for the job, and are never affected by them."""

import json
import os
import signal
import sys

import pytest

from harness import eventually
from harness.launching import free_port
from harness.webhooks import KEY, WebhookServer

RECORD = "--on-event 'cat >> events'"
CRASH_ONCE = """
    if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ValueError("$(touch injected) <!channel> " + os.environ["API_TOKEN"])
    assert "RANKRUN_WEBHOOK" not in os.environ
"""


def events(lab):
    path = lab.folder / "events"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def told(lab):
    return [(event["event"], event["code"]) for event in events(lab)]


@pytest.mark.parametrize("layout", ["--nproc 2", "--hosts localhost,localhost", "launchers"])
def test_a_job_that_restarts(lab, layout):
    lab.script(CRASH_ONCE)
    with WebhookServer() as server:
        lab.environ.update(API_TOKEN="opensesame", RANKRUN_WEBHOOK=server.url, RANKRUN_DEBUG="1")
        words = f"{RECORD} --metrics-file job.prom --max-restarts 1 job.py"
        jobs = lab.nodes(words, words) if layout == "launchers" else [lab.start(f"{layout} {words}")]
        (run_id,) = {job.ends().report["run"]["id"] for job in jobs}
    assert told(lab) == [
        ("start", None),
        ("failure", "rank-raised"),
        ("restart", "rank-raised"),
        ("end", None),
    ]
    assert server.events == events(lab)
    _, failure, _, end = server.events
    assert (failure["ranks"], failure["run_id"], end["outcome"], end["exit_code"]) == ([1], run_id, "ok", 0)
    assert "&lt;!channel&gt; &lt;secret " in failure["text"]
    assert f'rankrun_restarts_total{{run_id="{run_id}"}} 1\n' in (lab.folder / "job.prom").read_text()
    assert not (lab.folder / "injected").exists()
    assert [
        path for path in lab.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ] == []


def test_a_refusal_can_be_explained_by_the_command(lab):
    explain = f"{sys.executable} -m rankrun explain > explained"
    lab.write("job.toml", f"on-event = \"tee -a events | grep -q '.event.: .end' && {explain}; true\"")
    lab.run("--config job.toml missing.py", exits=78)
    assert told(lab) == [("failure", "script-missing"), ("end", "script-missing")]
    assert events(lab)[-1]["run_id"] in (lab.folder / "explained").read_text()


def test_of_the_nodes_that_find_no_coordinator_one_tells(lab):
    words = f"{RECORD} --nnodes 3 --master-addr 127.0.0.1 --master-port {free_port()} --rdzv-conf is_host=0"
    for node in [lab.start(f"{words} --join-timeout 1 --node-rank {n} --no-python true") for n in (1, 2)]:
        node.ends(75)
    assert told(lab) == [("failure", "host-missing"), ("end", "host-missing")]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_lost_node_is_told_once_even_if_it_coordinated(lab, victim):
    lab.script("idle()")
    nodes = lab.nodes(*(f"{RECORD} --rdzv-conf is_host={int(node == 0)} job.py" for node in range(3)))
    lab.wait_until_idle(3)
    eventually(lambda: events(lab))
    nodes.pop(victim).signal(signal.SIGKILL)
    for node in nodes:
        node.ends(75)
    assert told(lab) == [("start", None), ("failure", "host-lost"), ("end", "host-lost")]


def test_a_receiver_that_the_coordinator_lacks_gets_a_note(lab):
    both = "--metrics-file job.prom --no-python true"
    _, other = lab.nodes(f"--rdzv-conf is_host=1 {both}", f"--rdzv-conf is_host=0 {RECORD} {both}")
    (note,) = [message for message in other.ends().messages if "no effect" in message]
    assert (note.partition(",")[0], events(lab)) == ("--on-event has no effect", [])


def test_ctrl_c_does_not_stop_the_last_delivery(lab):
    lab.script("idle()")
    lab.write("tell.sh", "tee -a got | grep -q interrupted || exit 0\ntouch sending\nsleep 1\ncp got events")
    job = lab.start("--on-event 'sh tell.sh' job.py")
    lab.wait_until_idle(1)
    os.killpg(job.process.pid, signal.SIGTERM)
    lab.wait_for("sending")
    lab.wait_for(".launch0.json")
    os.killpg(job.process.pid, signal.SIGINT)
    job.ends(143)
    assert told(lab) == [("start", None), ("end", "interrupted")]


def test_receivers_that_hang_or_fail_change_nothing(lab):
    lab.script("print('trained'); sys.exit(3)")
    with WebhookServer() as server:
        command = "--on-event 'echo noise; cat >> events; sleep 600'"
        job = lab.run(f"{command} --webhook {server.url} --metrics-file job.py/x.prom job.py", exits=3)
    assert job.out == "trained\n"
    assert [event["event"] for event in server.events] == ["start", "failure", "end"]
    assert [event["event"] for event in events(lab)] == ["start", "end"]
    assert job.err.count("the --on-event command failed") == job.err.count("cannot write the metrics") == 1
    assert not lab.processes()


def test_a_command_does_not_outlive_a_killed_launcher(lab):
    lab.script("idle()")
    job = lab.start("--on-event 'cat > events; sleep 600' job.py")
    lab.wait_until_idle(1)
    eventually(lambda: events(lab))
    job.signal(signal.SIGKILL)
    eventually(lambda: not lab.processes(), lab.processes)


def test_a_check_and_a_dry_run_tell_no_one(lab):
    lab.script("pass")
    with WebhookServer() as server:
        words = f"{RECORD} --webhook {server.url} --metrics-file job.prom job.py"
        check, dry_run = lab.run(f"check {words}"), lab.run(f"--dry-run {words}")
    assert "--webhook has no effect: rankrun check starts no job" in check.messages
    assert "on event    cat >> events\nwebhook     <secret " in dry_run.out
    assert (server.events, events(lab), (lab.folder / "job.prom").exists()) == ([], [], False)
    assert KEY not in check.err + dry_run.out + dry_run.err


@pytest.mark.parametrize("nodes", ["--hosts a,b,c", "--nnodes 2 --node-rank 0 --master-addr a"])
def test_a_dry_run_shows_the_spares_and_the_timeouts(lab, nodes):
    words = "--spare-nodes 1 --max-restarts 2 --hang-timeout 60 --stall-timeout auto"
    shown = lab.run(f"--dry-run {nodes} {words} --no-python true").out
    assert "\nspares      1 of these nodes\n" in shown
    assert "\ntimeouts    60 s for a hang, auto for a stall\n" in shown


def test_a_url_of_another_kind_is_a_usage_error(lab):
    job = lab.run(f"{RECORD} --no-python true", env={"RANKRUN_WEBHOOK": "hooks.invalid/key"}, exits=2)
    assert job.messages == ["RANKRUN_WEBHOOK: expected a URL that starts with https:// or http://"]


def test_spawn_takes_the_options(lab):
    lab.script("import rankrun\nrankrun.spawn(abs, nprocs=1, on_event='cat >> events')")
    lab.run("job.py", command=(sys.executable,))
    assert [(each["event"], each["script"]) for each in events(lab)] == [
        ("start", "rankrun.spawn"),
        ("end", "rankrun.spawn"),
    ]
