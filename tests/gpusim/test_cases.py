"""NCCL jobs on simulated GPUs. harness/cases.py says how they are marked."""

import pytest

from harness import marked_line
from harness.cases import Case, cases_in
from harness.stacks import GPUSIM

FAULTY, HEALTHY = (GPUSIM / "cases" / kind for kind in ("faulty", "healthy"))
WITHOUT_THE_RECORDER = ["TORCH_NCCL_BLOCKING_WAIT=1", "TORCH_FR_BUFFER_SIZE=0", "TORCH_DIST_USE_NCCL2=1"]


@pytest.mark.parametrize("case", cases_in(HEALTHY), ids=repr)
def test_a_healthy_job_is_untouched(gpu, case):
    is_timed = "--hang-timeout" in case.words
    job = case.run_unharmed(gpu, tolerated=() if is_timed else ("ranks-waiting",))
    assert job.report["check_notes"]["reachability"] == "nccl"


@pytest.mark.parametrize("case", cases_in(FAULTY), ids=repr)
def test_a_faulty_job_is_explained(gpu, case):
    case.run_explained(gpu, "--no-preflight")


@pytest.mark.parametrize("name", ["early_exit_with_item", "gathers_alone", "receive_first_later"])
def test_a_host_that_spins_while_it_waits_is_explained_too(gpu, name):
    Case(FAULTY / f"{name}.py").run_explained(gpu, "--no-preflight", env={"GPUSIM_SPIN": "1"})


@pytest.mark.parametrize("name", ["metric_pairs_with_barrier", "swallowed_error", "uneven_batches"])
def test_different_calls_that_finish_with_garbage_are_still_the_cause(gpu, name):
    job = Case(FAULTY / f"{name}.py").run_explained(gpu, "--no-preflight", env={"GPUSIM_GARBAGE": "1"})
    assert job.cause["code"] == "collective-mismatch"


def test_reading_the_flight_recorder_does_not_ruin_a_graph_capture(gpu):
    """The simulator lets a host wait during a capture, which stands for any long native call in one."""
    gpu.script("""
        import ctypes, torch, torch.distributed as dist
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        cuda, token = ctypes.CDLL(None), torch.ones(1, device="cuda")
        def capture(seconds, meanwhile):
            torch.cuda._sleep(seconds * 10**9)
            (dist.recv if rank else dist.send)(token, 1 - rank)
            dist.all_reduce(token)
            cuda.cudaStreamBeginCapture(None, 0)
            meanwhile()
            return cuda.cudaStreamEndCapture(None, None)
        capture(0, token.item)
        watched = capture(6, token.item)
        recorder = sys.modules["_rankrun.compat.torch.flight_recorder"]
        was_read = recorder._ignores_captures.cache_info().currsize
        careless = capture(2, torch._C._distributed_c10d._dump_nccl_trace)
        print(json.dumps([watched, was_read, careless]))
        dist.destroy_process_group()
    """)
    invalidated = 901
    assert gpu.run("--no-preflight --nproc 2 job.py").printed == [[0, 1, invalidated]] * 2


def test_an_oom_error_keeps_its_traceback(gpu):
    job = Case(FAULTY / "out_of_memory_in_forward.py").run_explained(gpu)
    assert "torch.OutOfMemoryError: CUDA out of memory" in job.err
    assert "ValueError" not in job.err


def test_a_rank_that_is_stuck_in_its_loader_is_named_when_torchs_watchdog_ends_the_others(gpu):
    case = Case(FAULTY / "stuck_loader.py")
    job = gpu.start(case.words, env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"})  # else a minute more
    assert job.report["outcome"] == "failed"
    (notice,) = (finding for finding in job.report["findings"] if finding["code"] == "ranks-waiting")
    for finding in (notice, job.cause):
        assert finding["ranks"] == case.odd, job
        case.assert_names_the_line(job, finding)


def test_a_pipeline_deadlock_gets_a_warning_without_a_timeout(gpu):
    case = Case(FAULTY / "receive_first_later.py")
    job = gpu.start(case.words).says("[ranks-waiting]")
    assert "for each other" in job.err
    assert f"in recv from rank 0  {case.path.name}:{marked_line(case.path)} " in job.err


@pytest.mark.parametrize("setting", WITHOUT_THE_RECORDER)
def test_without_the_flight_recorder_the_watch_says_so_and_still_proves(gpu, setting):
    env = dict([setting.split("=")])
    job = Case(FAULTY / "early_exit_after_transfer.py").run_explained(gpu, "--no-preflight", env=env)
    assert job.cause["code"] == "collective-skipped"
    assert job.err.count("[watch-limited]") == job.err.count("Flight Recorder") == 1
    Case(HEALTHY / "long_queue.py").run_unharmed(gpu, env=env, tolerated=("watch-limited",))


def test_a_batch_of_transfers_that_lacks_its_partner(gpu):
    script = gpu.script("""
        import torch, torch.distributed as dist
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        dist.barrier()
        for step in range(3 - (rank == 1)):
            sent, got = torch.ones(1, device="cuda"), torch.ones(1, device="cuda")
            ring = [dist.P2POp(dist.isend, sent, (rank + 1) % 3), dist.P2POp(dist.irecv, got, (rank - 1) % 3)]
            for work in dist.batch_isend_irecv(ring):  # cause
                work.wait()
        got.item()
        dist.destroy_process_group()
    """)
    job = gpu.run("--no-preflight --nproc 3 job.py", exits=70)
    assert job.cause["code"] == "collective-skipped"
    assert "rank 1" in job.cause["message"].partition("\n")[0]
    assert marked_line(script) in [at["line"] for at in job.cause["locations"]]


def test_a_failure_long_after_a_barrier_has_paired_with_a_sum_is_still_a_failure(gpu):
    gpu.script("""
        import torch, torch.distributed as dist
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        value = torch.ones(1, device="cuda")
        dist.barrier() if rank else dist.all_reduce(value)
        wait_for("warned")
        assert rank == 0, "the data server is busy"
        dist.all_reduce(value)
        value.item()
    """)
    job = gpu.start("--no-preflight --nproc 2 job.py").says("[collectives-differ]")
    gpu.write("warned", "")
    errors = [finding for finding in job.ends(1).report["findings"] if finding["severity"] == "error"]
    assert [(finding["code"], finding["ranks"]) for finding in errors] == [("rank-raised", [1])]


def test_ranks_with_worlds_of_their_own_may_share_a_gpu(gpu):
    gpu.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(value := torch.ones(1, device="cuda"))
        print(value.item())
        dist.destroy_process_group()
    """)
    assert gpu.run("--nproc 2 job.py", env={"GPUSIM_DEVICES": "1"}).printed == [1.0, 1.0]


def test_a_skipped_collective_is_explained_across_two_hosts(gpu, hosts):
    case = Case(FAULTY / "clean_early_exit.py")
    size = int(case.header["ranks"])
    nodes = []
    for number, nproc in enumerate((1, size - 1)):
        variables = [
            f"{name}={gpu.environ[name]}" for name in ("GPUSIM_DIR", "LD_PRELOAD", "LD_LIBRARY_PATH")
        ]
        variables += ["GPUSIM_NETWORK=1", f"CUDA_VISIBLE_DEVICES={'1,2,3' if number else '0'}"]
        words = f"--nnodes 2 --nproc {nproc} --master-addr {hosts.names[1]} --node-rank {number} {case.path}"
        nodes.append(hosts.start(gpu, number + 1, words, *variables))
    for node in nodes:
        errors = [finding for finding in node.ends(70).report["findings"] if finding["severity"] == "error"]
        assert (errors[0]["code"], errors[0]["ranks"]) == ("collective-skipped", case.odd)
        case.assert_names_the_line(node, errors[0])


def test_ranks_that_share_a_rank_on_nccl(gpu):
    gpu.script("""
        import torch, torch.distributed as dist
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
        dist.barrier()
    """)
    for node in gpu.nodes("job.py", "job.py", options="--no-preflight"):
        assert (node.ends(70).cause["code"], node.cause["ranks"]) == ("rendezvous-mismatch", [1])
