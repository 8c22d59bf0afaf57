"""What happens after the watch has proved a job wrong, and the proofs that need more than one script."""

import contextlib
import json
import os
import runpy
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import marked_line
from rankrun import flags

TWO = "--no-preflight --nproc 2"
GATED = """
    import contextlib, rankrun.flags
    @contextlib.contextmanager
    def profiler():
        dist.all_reduce(torch.ones(1))  # cause
        yield
    with rankrun.flags.gated("profile", profiler):
        dist.all_reduce(torch.ones(1))
"""


def test_a_divergence_is_not_restarted_and_can_be_replayed(lab, gloo):
    gloo("dist.all_reduce(torch.ones(1)) if rank else dist.barrier()")
    job = lab.run(f"{TWO} --max-restarts 2 --html page.html job.py --api-key swordfish", exits=70)
    assert job.report["run"]["restarts"] == 0
    assert f"rankrun explain {job.report['run']['id']}" in job.err
    assert json.loads(lab.run("explain --json").out) == job.report
    replay, page = lab.run("explain").out, (lab.folder / "page.html").read_text()
    assert "distributed_c10d.py" in replay
    assert "distributed_c10d.py" in page
    assert "swordfish" not in replay + page


def test_a_deadlock_that_follows_an_exception_is_restarted(lab, gloo):
    gloo("""
        replicas = dist.new_group([0, 1])
        try:
            if (os.environ["TORCHELASTIC_RESTART_COUNT"], rank) == ("0", 1):
                raise OSError("the data server is busy")
            dist.all_reduce(torch.ones(1), group=replicas)
        finally:
            dist.barrier()
    """)
    job = lab.run(f"{TWO} --max-restarts 1 job.py")
    assert job.report["run"]["restarts"] == 1
    assert "while handling OSError" in job.err


def test_a_skipped_finding_is_a_warning_and_the_job_continues(lab, gloo):
    gloo("dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32)); time.sleep(2)")
    job = lab.run(f"{TWO} --skip collective-data-mismatch job.py")
    assert [(f["code"], f["severity"]) for f in job.report["findings"]] == [
        ("collective-data-mismatch", "warning")
    ]


def test_the_hang_timeout_still_ends_a_deadlock_whose_finding_is_skipped(lab, gloo):
    gloo("dist.recv(torch.ones(1), 1 - rank)")
    job = lab.run(f"{TWO} --skip collective-cycle --hang-timeout 5 job.py", exits=70)
    assert {f["code"]: f["severity"] for f in job.report["findings"]} == {
        "collective-cycle": "warning",
        "hang-timeout": "error",
    }


def test_a_skipped_hang_timeout_is_a_warning(lab, gloo):
    gloo("""
        if rank: wait_for("warned")
        dist.barrier()
    """)
    job = lab.start(f"{TWO} --skip hang-timeout --hang-timeout 1 job.py").says("[hang-timeout]")
    lab.write("warned", "")
    assert [(f["code"], f["severity"]) for f in job.ends().report["findings"]] == [
        ("hang-timeout", "warning")
    ]


def test_a_collective_within_gated_code(lab, gloo):
    script = gloo(GATED)
    job = lab.run(f"{TWO} --flag profile=true --gate profile=0 job.py", exits=70)
    assert (job.cause["code"], job.cause["ranks"]) == ("collective-gated", [0])
    assert job.cause["locations"][0]["line"] == marked_line(script)


@pytest.mark.ranks(3, flag={"profile": True}, gate={"profile": "0-1"})
def test_gated_code_may_use_a_group_within_its_gate(dist):
    import torch

    @contextlib.contextmanager
    def profiler():
        dist.barrier(pair)
        yield

    pair = dist.new_group([0, 1])
    with flags.gated("profile", profiler):
        dist.all_reduce(total := torch.ones(1))
    assert total.item() == 3


def test_one_wrong_dtype_among_thousands_behind_a_wrapper(lab, gloo):
    gloo("""
        for step in range(3000):
            dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank and step == 1234 else torch.float32))
        idle()
    """)
    job = lab.run(f"{TWO} --no-python sh -c", f"cd . && {sys.executable} job.py | cat", exits=70)
    assert job.cause["code"] == "collective-data-mismatch"
    assert "int32[1]" in job.cause["message"]


def test_ranks_that_a_rank_forks_are_watched(lab):
    script = lab.script("""
        import torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
            dist.recv(torch.ones(1), 1 - rank)  # cause
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    job = lab.run("--no-preflight job.py", exits=70)
    assert (job.cause["code"], job.cause["ranks"]) == ("collective-cycle", [0, 1])
    assert job.cause["locations"][0]["line"] == marked_line(script)


def test_a_rank_that_failed_is_the_cause_although_others_wait_for_it(lab):
    lab.script("""
        import jax
        from jax.experimental import multihost_utils
        jax.distributed.initialize()
        try:
            assert rank == 0, "shard 1 is empty"
            multihost_utils.sync_global_devices("loaded")
        finally:
            jax.distributed.shutdown()
    """)
    job = lab.run(f"{TWO} job.py", exits=1)
    assert (job.cause["code"], job.cause["ranks"]) == ("rank-raised", [1])
    assert "shard 1 is empty" in job.err


def test_every_manually_started_node_gets_the_finding(lab, gloo):
    gloo("dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32))")
    nodes = lab.nodes("job.py", "--html page.html job.py", options="--no-preflight")
    assert [node.ends(70).cause["code"] for node in nodes] == ["collective-data-mismatch"] * 2
    assert "<table" in (lab.folder / "page.html").read_text()


def test_a_node_with_no_watch_is_never_blamed(lab, gloo):
    gloo("time.sleep(3 * rank); dist.barrier()")
    for node in lab.nodes("job.py", "--no-watch job.py", options="--no-preflight"):
        assert node.ends().report["findings"] == []


def test_python_3_12_tells_what_a_library_raised_and_the_script_swallowed(lab, gloo, xla):
    script = gloo("""
        for text in ["1", "{" if rank else "2"]:
            try:
                value = json.loads(text)  # cause
            except Exception:
                continue
            dist.all_reduce(torch.tensor(value))
        dist.barrier()
    """)
    job = lab.run(f"{TWO} job.py", command=(xla, "-m", "rankrun"), exits=70)
    assert job.cause["ranks"] == [1]
    assert "rank 1 swallowed JSONDecodeError: Expecting property name" in job.err
    assert f"job.py:{marked_line(script)})" in job.err


def test_torch_xla_ranks_that_trace_different_collectives_and_block(lab, xla):
    """On the CPU each process is a world of one, so its rank and its blocking are simulated."""
    script = lab.script("""
        import torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.runtime as xr
        xr.world_size, xr.global_ordinal = lambda: 3, lambda: rank
        value = torch.ones(4, device="xla")
        xm.all_reduce("sum", value)
        if rank == 1:
            xm.all_reduce("sum", value.sum())  # cause
        xm.all_reduce("sum", value)
        _xla_step_marker = signal.pause
        _xla_step_marker()
    """)
    job = lab.run("--no-preflight --nproc 3 job.py", command=(xla, "-m", "rankrun"), exits=70)
    assert (job.cause["code"], job.cause["ranks"]) == ("collective-mismatch", [1])
    assert job.cause["locations"][0]["line"] == marked_line(script)


UPLOADER = """
    import threading, time, torch
    def report(group):
        def upload():
            time.sleep(2.5)
            torch.distributed.send(torch.ones(1), 1, group)
        threading.Thread(target=upload).start()
"""


@pytest.mark.ranks(2)
def test_other_threads_may_unblock_a_rank(dist, rank, scratch):
    import torch

    library = runpy.run_path(str(scratch.write(f"{rank}/site-packages/uploader.py", UPLOADER)))
    side, received = dist.new_group(), torch.zeros(1)
    dist.recv(received, 0, side) if rank else library["report"](side)
    dist.barrier()

    listener = threading.Thread(target=dist.recv, args=(received, 1, side))
    if rank == 0:
        listener.start()
        ThreadPoolExecutor().submit(time.sleep, 2.5).result()
    dist.barrier()
    dist.send(torch.ones(1), 0, side) if rank else listener.join()
    assert received.item() == 1


@pytest.mark.ranks(2)
def test_a_group_with_a_rendezvous_of_its_own_holds_none_of_the_jobs_ranks(dist, rank, tmp_path):
    import torch

    def with_the_server(place):
        c10d, store = dist.distributed_c10d, dist.FileStore(f"{tmp_path}/server", 2)
        group, _ = c10d._new_process_group_helper(
            2, place, [], dist.Backend("gloo"), store, group_name="s", timeout=c10d.default_pg_timeout
        )
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        time.sleep(2.5 * place)
        dist.broadcast(torch.ones(1), 0, group)

    if rank == 0:
        if (server := os.fork()) == 0:
            with_the_server(1)
            os._exit(0)
        with_the_server(0)
        assert os.waitpid(server, 0)[1] == 0
    dist.barrier()
