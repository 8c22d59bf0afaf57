"""Which rank is named as the cause of a failure, with its exit code and its exception."""

import os
import signal
import subprocess
import sys

import pytest

from harness import CASES, ROOT, marked_line
from harness.launching import RANKRUN

GLOO = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
"""


def test_a_rank_that_cleans_up_slowly_is_still_the_cause(lab):
    case = CASES / "faulty/raise_then_clean_up.py"
    job = lab.run(f"--no-preflight --nproc-per-node 3 {case}", exits=1)
    assert job.cause["ranks"] == [2]
    assert job.cause["locations"][0] == {"file": str(case), "line": marked_line(case)}
    assert job.err.count("Traceback") == job.err.count("ValueError: shard 17 is empty") == 1
    assert "ranks 0-1" in job.err


@pytest.mark.parametrize(
    ("action", "exit_code", "code"),
    [
        ("sys.exit(42)", 42, "rank-exited"),
        ("os._exit(3)", 3, "rank-exited"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", 139, "rank-killed"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank-killed"),
    ],
)
def test_ranks_waiting_in_a_collective_are_not_blamed(lab, action, exit_code, code):
    lab.script(f"{GLOO}    if rank == 1: {action}\n    dist.all_reduce(torch.ones(1))")
    job = lab.run("--no-preflight --nproc 3 job.py", exits=exit_code)
    assert (job.report["outcome"], job.cause["code"], job.cause["ranks"]) == ("failed", code, [1])


def test_the_same_exception_on_all_ranks_is_shown_once(lab):
    lab.script("touch(f'r{rank}'); wait_for('r0', 'r1', 'r2', 'r3'); {}['key']")
    assert lab.run("--nproc 4 job.py", exits=1).err.count("KeyError: 'key'") == 1


def test_an_exception_behind_a_shell_wrapper(lab):
    script = lab.script("raise OSError('disk')  # cause")
    job = lab.run("--no-python sh -c", f"{RANKRUN[0]} job.py; exit 9", exits=9)
    assert job.cause["locations"][0]["line"] == marked_line(script)


def test_an_exception_that_a_wrapper_ignores_is_shown_and_ends_nothing(lab):
    lab.script("raise OSError('disk')")
    job = lab.run("--no-python sh -c", f"{RANKRUN[0]} job.py; echo went on")
    assert (job.out, job.err.count("OSError: disk")) == ("went on\n", 1)


def test_a_caught_or_printed_exception_is_no_failure(lab):
    lab.script("""
        import threading, traceback
        try: 1 / 0
        except ZeroDivisionError: traceback.print_exc()
        threading.Thread(target=lambda: [][0]).start()
    """)
    job = lab.run("job.py")
    assert job.report["findings"] == []
    assert "ZeroDivisionError" in job.err
    assert "IndexError" in job.err


def test_without_the_hook_the_traceback_is_left_alone(lab):
    lab.script("raise OSError('disk')")
    job = lab.run("--no-watch job.py", exits=1)
    assert job.err.startswith("rankrun: starting")
    assert "OSError: disk" in job.cause["message"]


def test_the_end_of_redirected_error_output_is_shown(lab):
    assert (
        "no such shard"
        in lab.run("-r 3 --log-dir logs --no-python sh -c", "echo no such shard >&2; exit 5", exits=5).err
    )


def test_without_the_watch_a_rank_that_leaves_early_is_still_named(lab):
    lab.script(f"{GLOO}    if rank == 1: sys.exit(0)\n    dist.all_reduce(torch.ones(1))")
    job = lab.run("--no-preflight --no-watch --nproc 2 job.py", exits=1)
    assert (job.cause["code"], job.cause["ranks"]) == ("rank-left-early", [1])


def test_a_stopped_rank_is_named_and_may_resume(lab):
    lab.script("""
        if rank == 1:
            pathlib.Path("pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
    """)
    job = lab.start("--nproc 2 job.py").says("is stopped by SIGSTOP").says("rank 1")
    os.kill(int((lab.folder / "pid").read_text()), signal.SIGCONT)
    job.ends()


def test_an_exception_that_a_wrapper_got_past_is_not_blamed_later(lab):
    wrapper = f"{RANKRUN[0]} -c 'import apex' 2>/dev/null; sleep 2; [ $RANK = 1 ] && exit 7; sleep 99"
    cause = lab.run("--nproc 2 --no-python sh -c", wrapper, exits=7).cause
    assert (cause["code"], cause["ranks"]) == ("rank-exited", [1])


def test_a_failed_download_is_not_taken_for_a_lost_peer(lab):
    lab.script("""
        try:
            import apex
        except ImportError:
            rank or idle()
        wait_for("idle0")
        raise ConnectionError("connection refused (/runs/nccl/shard0)")
    """)
    cause = lab.run("--nproc 2 job.py", exits=1).cause
    assert (cause["code"], cause["ranks"]) == ("rank-raised", [1])


def test_a_rank_that_raised_and_never_exits_fails_the_job(lab):
    lab.script("import threading; threading.Thread(target=idle).start(); raise KeyError('shard')")
    job = lab.run("--shutdown-timeout 1 job.py", exits=1)
    assert (job.cause["code"], job.err.count("Traceback")) == ("rank-raised", 1)


def test_the_root_cause_is_not_searched_for_at_every_rank_update():
    """Searching at every update takes over a minute for 512 ranks."""
    counting = (
        "import runpy, sys; from rankrun.job import attempt as s;"
        "looks, clear = [], s.cause_is_clear;"
        "s.cause_is_clear = lambda ranks: looks.append(1) or clear(ranks);"
        "runpy.run_path(sys.argv.pop(1)); print(len(looks))"
    )
    argv = [sys.executable, "-c", counting, ROOT / "benchmarks/workloads/crash.py", "64", "8"]
    assert 0 < int(subprocess.check_output(argv).split()[-1]) < 512


def test_a_program_whose_interpreter_is_missing(lab):
    lab.write("job", "#!/no/such/interpreter\n", executable=True)
    job = lab.start("--no-preflight --no-python ./job")
    assert job.report["outcome"] == "failed"
    assert (job.cause["code"], job.cause["ranks"]) == ("rank-not-started", [0])
    assert "#! line" in job.cause["fix"]
