"""Each part of the watch is broken in turn. A job must still run, and --hang-timeout must still hold."""

import pytest

START = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
"""
PLANTED = "ZeroDivisionError: planted <secret "


@pytest.mark.parametrize(
    "function",
    [
        "watch.monitor.proofs",
        "watch.monitor.find_straggler",
        "watch.monitor.explain_straggler",
        "watch.monitor.build_status_view",
        "watch.poller.WaitGraph",
        "watch.poller.unpack",
        "watch.poller.Digests.compare",
        "watch.collector.snapshot_of",
    ],
)
def test_the_timeout_outlasts_a_fault_in_the_diagnosis(lab, breaking, secret, function):
    lab.script(START + "    idle() if rank else dist.barrier()")
    job = lab.run("--no-preflight --nproc 2 --hang-timeout 2 job.py", command=breaking(function), exits=70)
    assert [finding["code"] for finding in job.report["findings"] if finding["severity"] == "error"] == [
        "hang-timeout"
    ]
    assert "[watch-limited]" in job.err
    assert PLANTED in job.err
    assert secret not in job.err
    assert lab.processes() == []


@pytest.mark.parametrize(
    "function", ["watch.reader.CallReader._apply_fact", "watch.collector.Collector._group_progress"]
)
def test_a_job_runs_on_without_its_watch_and_is_warned_once(lab, breaking, function):
    lab.script(START + "    time.sleep(2 * rank); dist.barrier(); print('ran')")
    job = lab.run("--no-preflight --nproc 2 job.py", command=breaking(function))
    assert job.out.count("ran") == 2
    assert [finding["code"] for finding in job.report["findings"]] == ["watch-limited"]
    assert job.err.count(PLANTED) == 1


def test_a_fault_within_a_rank_ends_only_the_watch_of_it(lab):
    lab.script(
        START
        + """
    if rank: sys.modules["_rankrun.ring_buffer"].Writer.write = None
    total = torch.ones(1)
    dist.all_reduce(total)
    time.sleep(2 * rank)
    dist.barrier()
    print(total.item())
    """
    )
    job = lab.run("--no-preflight --nproc 2 job.py", env={"RANKRUN_DEBUG": "1"})
    assert job.printed == [2.0, 2.0]
    assert {finding["code"] for finding in job.report["findings"]} == {"watch-limited"}
    assert "on rank 1, collectives are not watched: TypeError" in job.err
    assert "Traceback" in job.err


def test_a_failure_keeps_its_exit_code_and_traceback_if_the_search_for_its_cause_breaks(lab, breaking):
    lab.script("raise KeyError('the users own')")
    job = lab.run("job.py", command=breaking("diagnose.root_cause.find_root_cause"), exits=1)
    assert "KeyError: 'the users own'" in job.err
    assert PLANTED in job.err
