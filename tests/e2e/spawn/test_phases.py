import os
import re
import signal
import sys

import pytest

import rankrun
from harness import ROOT, eventually, marked_line


def test_calls_of_any_size_in_any_order_leave_nothing_behind(lab, python):
    leaked = {
        "WORLD_SIZE": "8",
        "RANK": "5",
        "MASTER_PORT": "1",
        "NEURON_PJRT_PROCESSES_NUM_DEVICES": "1,1,1",
    }
    job = python(
        """
    def total(index, scale):
        import torch, torch.distributed as dist
        assert "NEURON_PJRT_PROCESSES_NUM_DEVICES" not in os.environ and "LEAK" not in os.environ
        os.environ["LEAK"] = "1"
        dist.init_process_group("gloo")
        dist.all_reduce(value := torch.tensor(scale))
        dist.destroy_process_group()
        return index, value.item()
    if __name__ == "__main__":
        before = dict(os.environ)
        print(json.dumps([rankrun.spawn(total, (10,), size) for size in (3, 1, 2)]))
        assert os.environ == before
    """,
        env=leaked,
    ).ends()
    assert job.printed == [[[[0, 30], [1, 30], [2, 30]], [[0, 10]], [[0, 20], [1, 20]]]]
    assert job.err.count("Checks passed") == 3
    assert "reachability" not in job.err  # only a pass goes unnamed
    assert not lab.processes()


def test_a_guarded_script_is_imported_again_as_with_xmp_spawn(python):
    job = python("""
    "In place of xmp.spawn(work)."
    import dataclasses, random, threading
    random.seed(3)
    LOCK = threading.Lock()
    @dataclasses.dataclass
    class Result: value: float
    def work(index):
        with LOCK: return Result(random.random())
    if __name__ == "__main__":
        print(rankrun.spawn(work, nprocs=2, start_method="fork", join=True, daemon=False) == [work(0)] * 2)
    """)
    assert job.ends().out == "True\n"


@pytest.mark.parametrize(
    "call",
    [
        "SCALE = 3; print(rankrun.spawn(work, nprocs=2))",
        "if __name__ == '__main__': SCALE = 3; print(rankrun.spawn(work, nprocs=2))",
        "if __name__ == '__main__': print(rankrun.spawn(lambda index: 3 * index, nprocs=2))",
    ],
    ids=["no guard", "a global set under the guard", "a lambda"],
)
def test_otherwise_the_function_is_pickled_by_value(python, call):
    assert python(f"    def work(index): return index * SCALE\n    {call}").ends().out == "[0, 3]\n"


def test_from_a_real_notebook_kernel(lab):
    lab.script("""
        from jupyter_client.manager import KernelManager
        manager = KernelManager(transport="ipc")
        manager.start_kernel()
        cell = '''
        import rankrun
        class Point: pass
        def work(index):
            print("hello from", index)
            return Point()
        print([type(point) is Point for point in rankrun.spawn(work, nprocs=2)])
        try:
            rankrun.spawn(lambda index: index / 0)
        except ZeroDivisionError as error:
            print("its line is shown:", "index / 0" in str(error.__cause__))
        '''
        manager.blocking_client().execute_interactive(cell, timeout=100)
        manager.shutdown_kernel(now=True)
    """)
    lines = lab.run("job.py", command=(sys.executable,)).out.splitlines()
    assert sorted(lines) == ["[True, True]", "hello from 0", "hello from 1", "its line is shown: True"]


def test_the_first_real_exception_comes_at_once_with_its_traceback(lab, python):
    job = python("""
    class ShardError(Exception): pass
    def work(index):
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if index == 2: raise ShardError("shard 17 is empty")
        dist.barrier() if index else idle()
    try:
        rankrun.spawn(work, nprocs=3, no_preflight=True)
    except ShardError as error:
        print(error.args, error.__cause__.report["findings"][0]["ranks"])
        raise
    """).ends(1)
    assert job.out == "('shard 17 is empty',) [2]\n"
    assert "rank_main" not in job.err
    assert job.err.count('raise ShardError("shard 17 is empty")') == 1
    assert not lab.processes()


@pytest.fixture
def here(lab, monkeypatch):
    """For calls made in the test's own process."""
    monkeypatch.setattr(os, "environ", dict(lab.environ))
    monkeypatch.chdir(lab.folder)


@pytest.mark.usefixtures("here")
def test_a_rank_that_dies_gives_a_spawn_error():
    with pytest.raises(rankrun.SpawnError, match=r"rank 1 .* killed by SIGSEGV") as error:
        rankrun.spawn(
            lambda index: index and signal.raise_signal(signal.SIGSEGV), nprocs=2, no_preflight=True
        )
    assert error.value.report["exit_code"] == 139


def test_an_exception_that_cannot_be_rebuilt_gives_its_text(python):
    job = python("""
    class TwoParts(Exception):
        def __init__(self, one, other): super().__init__(f"{one} and {other}")
    def work(index): raise TwoParts("this", "that")
    rankrun.spawn(work)
    """).ends(1)
    assert "SpawnError: rank 0" in job.err
    assert "TwoParts: this and that" in job.err


@pytest.mark.usefixtures("here")
def test_the_job_is_checked_first(lab):
    llama = ROOT / "tests/unit/preflight/memory/data/llama3_70b.json"
    with pytest.raises(rankrun.SpawnError, match="memory-exceeded"):
        rankrun.spawn(lambda index: open("ran", "w").close(), model=llama, device="trn1")
    assert not (lab.folder / "ran").exists()


@pytest.mark.usefixtures("here")
def test_options_and_flags():
    flags = {"steps": 3, "tag": "7", "fast": False}
    seen = rankrun.spawn(
        lambda _: {name: rankrun.flags.get(name) for name in flags}, flag=flags, no_preflight=True
    )
    assert seen == [flags]


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"nprocs": 0}, ValueError, "nprocs"),
        ({"start_method": "thread"}, ValueError, "start_method"),
        ({"timeout": "5"}, ValueError, "timeout must be None or a positive number"),
        ({"nnodes": 2}, ValueError, "nnodes"),
        ({"max_restart5": 1}, ValueError, "did you mean --max-restarts"),
        ({"args": [(n for n in ())]}, TypeError, "cannot be pickled"),
    ],
)
def test_bad_arguments(options, kind, text):
    with pytest.raises(kind, match=text):
        rankrun.spawn(print, **options)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_end_with_their_caller(lab, python, signum):
    job = python("    rankrun.spawn(lambda index: touch(f'idle{index}') or time.sleep(999), nprocs=2)")
    lab.wait_until_idle(2)
    job.signal(signum)
    job.ends(-signum)
    eventually(lambda: not lab.processes(), lab.processes)


@pytest.mark.ranks(2)
def test_under_rankrun_it_runs_in_place(rank):
    assert rankrun.spawn(lambda index: (index, os.getpid())) == [(rank, os.getpid())]


@pytest.mark.ranks(1)
def test_the_only_rank_of_a_job_may_launch_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKRUN_STATE_DIR", str(tmp_path))
    for size in (2, 1):
        assert len(set(rankrun.spawn(lambda _: os.getpid(), nprocs=size)) - {os.getpid()}) == size


def test_a_timeout_stops_the_ranks_and_says_where_each_was(lab, python):
    job = python("""
    def work(index):
        if index:
            time.sleep(999)  # cause
        signal.pause()
    print(rankrun.spawn(lambda index: index, nprocs=2, timeout=999, no_preflight=True))
    rankrun.spawn(work, nprocs=2, timeout=8, no_preflight=True)
    """).ends(1)
    assert job.out == "[0, 1]\n"
    assert "SpawnError: the ranks were stopped at their timeout of 8 s" in job.err
    line = marked_line(lab.folder / "job.py")
    assert re.search(rf"rank 0 .*job.py:{line + 1} .*rank 1 .*job.py:{line} ", job.err, re.DOTALL), job
    assert not lab.processes()


def test_a_managers_queue_and_an_exception_that_formats_its_message(python):
    job = python("""
    class StepError(Exception):
        def __init__(self, step): super().__init__(f"failed at step {step}")
    def work(index, queue):
        queue.put(index)
        raise StepError(3)
    if __name__ == "__main__":
        queue = __import__("multiprocessing").Manager().Queue()
        try: rankrun.spawn(work, (queue,))
        except StepError as error: print(queue.get(), error)
    """)
    assert job.ends().out == "0 failed at step 3\n"


def test_the_checks_see_only_the_function_that_is_spawned(python, hardware):
    hardware.two_gpus()
    job = python("""
    def connect():
        import torch.distributed as dist
        dist.init_process_group("nccl")
    def train(index): connect()
    def tokenize(index): return index
    print(rankrun.spawn(tokenize, nprocs=3))
    rankrun.spawn(train, nprocs=3)
    """)
    assert job.ends(1).out == "[0, 1, 2]\n"
    assert "too-many-ranks" in job.err


def test_options_stay_out_of_the_process_list(lab, python):
    python("    rankrun.spawn(lambda index: idle(), env={'HF_TOKEN': 'hunter22'})")
    lab.wait_until_idle(1)
    assert not [process for process in lab.processes() if "hunter22" in " ".join(process.cmdline())]
