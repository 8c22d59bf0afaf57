"""Jobs whose ranks are processes that a launched rank has started."""

import json
import re

import pytest

from harness import marked_line
from harness.launching import free_port

# Its arguments are the start method, then one fault for each world in turn. Rank 1 has the fault.
SPAWNS = """\
import os, signal, subprocess, sys, time
import torch, torch.distributed as dist, torch.multiprocessing as mp

def work(index, fault):
    rank, size = int(os.environ.get("FIRST", 0)) + index, int(os.environ.get("SIZE", 3))
    is_odd = rank == int(os.environ.get("ODD", 1))
    if is_odd and fault == "early":
        raise KeyError("no data")  # early
    dist.init_process_group("gloo", rank=rank, world_size=size)
    x = torch.ones(1)
    dist.all_reduce(x)  # kill
    if is_odd and fault == "mismatch":
        dist.broadcast(x, 0)  # mismatch
    if is_odd and fault in ("raise", "handled"):
        raise ValueError("bad batch")  # raise
    if is_odd and fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if is_odd and fault == "sleep":
        time.sleep(1000)  # sleep
    if is_odd and fault == "return":
        return
    dist.all_reduce(x)  # return
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    how, nprocs = sys.argv[1], int(os.environ.get("NPROCS", 3))
    if how == "child":
        sys.exit(work(1, sys.argv[2]))
    if "PORT" in os.environ:
        os.environ["MASTER_PORT"] = os.environ["PORT"]
    for fault in sys.argv[2:]:
        if fault == "own":
            raise OSError("the parent's own")  # own
        if how == "subprocess":  # as in Lightning, the parent is rank 0
            subprocess.Popen([sys.executable, __file__, "child", fault])
            work(0, fault)
            continue
        try:
            mp.start_processes(work, (fault,), nprocs, start_method=how)
        except mp.ProcessRaisedException:
            if fault != "handled":
                raise
            print("handled", file=sys.stderr)
"""


@pytest.fixture
def spawns(lab):
    lab.environ.update(PORT=str(free_port()), RANKRUN_SKIP="reachability,known-issues")
    return lab.write("job.py", SPAWNS)


def assert_blames(job, code, ranks, script, mark):
    cause = job.cause
    assert (cause["code"], cause["ranks"]) == (code, ranks), job
    assert marked_line(script, f"# {mark}") in [place["line"] for place in cause["locations"]], job


@pytest.mark.parametrize(
    ("faults", "exits", "code"),
    [
        ("ok mismatch", 70, "collective-mismatch"),
        ("return", 70, "collective-skipped"),
        ("raise", 1, "rank-raised"),
        ("early", 1, "rank-raised"),
        ("kill", 1, "rank-killed"),
    ],
)
def test_a_fault_names_the_true_rank_and_its_line(lab, spawns, faults, exits, code):
    job = lab.run(f"job.py fork {faults}", exits=exits)
    assert_blames(job, code, [1], spawns, faults.split()[-1])
    assert exits == 1 or "Traceback" not in job.err, job


def test_a_stall_and_its_status_view_name_the_true_rank(lab, spawns):
    job = lab.run("--stall-timeout 3 job.py fork sleep", exits=70)
    assert_blames(job, "job-stalled", [1], spawns, "sleep")
    (scene,) = (lab.folder / ".state").rglob("scene.json")
    lanes = json.loads(scene.read_text())["lanes"]
    assert [(lane["ranks"], lane["odd"]) for lane in lanes] == [("1", True), ("0,2", False)]


def test_a_parent_that_is_rank_0_is_not_blamed_for_its_child(lab, spawns):
    job = lab.run("job.py subprocess raise", exits=1, env={"SIZE": "2"})
    assert_blames(job, "rank-raised", [1], spawns, "raise")
    assert re.search(r"rank 0 \(.*lost a peer", job.cause["message"], re.DOTALL), job


def test_a_parent_may_handle_a_failure_and_spawn_again_on_the_launchers_store(lab, spawns):
    del lab.environ["PORT"]
    job = lab.run("job.py fork handled ok")
    assert "handled" in job.err
    assert job.report["findings"] == []


def test_a_parents_own_error_is_not_put_on_a_rank(lab, spawns):
    job = lab.run("job.py fork handled own", exits=1)
    assert_blames(job, "rank-raised", [], spawns, "own")
    assert job.cause["message"].startswith("the ranks' parent process")


@pytest.mark.parametrize(("fault", "code"), [("mismatch", "collective-mismatch"), ("raise", "rank-raised")])
def test_each_node_spawns_its_share(lab, spawns, fault, code):
    shares = [{"SIZE": "4", "NPROCS": "2", "ODD": "3", "FIRST": first} for first in "02"]
    for job in lab.nodes(*[f"job.py fork {fault}"] * 2, env=shares):
        assert_blames(job, code, [3], spawns, fault)
        assert fault == "raise" or "Traceback" not in job.err, job


def test_ranks_without_a_launcher_give_a_gap_and_no_proof(lab, spawns):
    world = {"SIZE": "3", "ODD": "0", "MASTER_ADDR": "127.0.0.1"}
    lab.start("job.py fork sleep", command=[lab.python], env={**world, "NPROCS": "1"})
    job = lab.run("--hang-timeout 5 job.py fork sleep", exits=70, env={**world, "NPROCS": "2", "FIRST": "1"})
    assert_blames(job, "hang-timeout", [0], spawns, "return")
    assert job.cause["hosts"] == []
    assert "cannot see rank 0 of the job's 3 ranks" in job.err


def test_a_script_that_spawns_and_reads_rank_variables_is_pointed_at_wrap(lab, spawns):
    lab.write(
        "dual.py",
        "import os, time\n"
        "if 'RANK' in os.environ: time.sleep(1)\n"
        "else: torch.multiprocessing.spawn(torch.distributed.init_process_group)\n",
    )
    job = lab.run("dual.py")
    assert job.cause["code"] == "script-starts-ranks"
    assert "rankrun wrap python" in job.err


def test_lightning_starts_its_own_ranks_as_under_plain_python(lab, spawns):
    script = lab.write(
        "job.py",
        """\
import torch
from lightning.fabric import Fabric

def work(fabric):
    if fabric.global_rank == 2:
        fabric.all_gather(torch.ones(1))  # cause
    fabric.all_reduce(torch.ones(1))

Fabric(accelerator="cpu", devices=3, strategy="ddp_fork").launch(work)
""",
    )
    job = lab.run("job.py", exits=70)
    assert_blames(job, "collective-mismatch", [2], script, "cause")
    assert "Traceback" not in job.err, job
