"""A wait for a straggler is reported once, shown on request, and fatal only with --hang-timeout."""

import json
import os
import signal
import subprocess

import pytest

from harness import CASES, eventually, marked_line

TWO = "--no-preflight --nproc 2"


def status(lab):
    return json.loads(lab.run("status --json").out)


def status_view_with(lab, doing):
    def look():
        status_view = status(lab)["scene"]
        return status_view and any(doing in lane["doing"] for lane in status_view["lanes"]) and status_view

    return eventually(look)


def test_a_slow_checkpoint_is_reported_once_and_left_alone(lab):
    job = lab.run(f"--no-preflight --nproc 3 {CASES}/healthy/slow_checkpoint.py")
    assert [(f["code"], f["severity"], f["ranks"]) for f in job.report["findings"]] == [
        ("ranks-waiting", "warning", [0])
    ]
    assert job.err.count("ranks 1-2 have waited") == job.err.count("time.sleep(20)") == 1


def test_the_hang_timeout_names_a_rank_that_holds_the_gil(lab, gloo):
    script = gloo("""
        import ctypes
        signal.signal(signal.SIGUSR1, lambda *_: touch("disturbed"))
        dist.barrier()
        def decode():
            ctypes.PyDLL(None).pause()  # cause
            touch("disturbed")
        if rank == 1: decode()
        dist.barrier()
    """)
    job = lab.run(f"{TWO} --hang-timeout 3 job.py", exits=70)
    assert (job.cause["code"], job.cause["ranks"]) == ("hang-timeout", [1])
    assert job.cause["locations"][0]["line"] == marked_line(script)
    assert "holding the GIL" in job.err
    assert not (lab.folder / "disturbed").exists()


def test_status_follows_a_live_job(lab, gloo):
    gloo("""
        class Slow:
            def __reduce__(self):
                wait_for("saved")
                return int, ()
        for _ in range(60):
            time.sleep(0.1 * rank)
            dist.all_reduce(torch.ones(1))
        touch(f"idle{rank}")
        if rank == 0:
            pathlib.Path("pid").write_text(str(os.getpid()))
            torch.save(Slow(), "checkpoint")
        dist.barrier()
    """)
    job = lab.start(f"{TWO} job.py")
    lab.wait_until_idle(2)
    status_view = status_view_with(lab, "in barrier, for")
    assert [(lane["ranks"], lane["doing"]) for lane in status_view["lanes"] if lane["odd"]] == [
        ("0", "saving")
    ]
    assert status_view["slowest"].startswith("rank 1 ")

    saver = int((lab.folder / "pid").read_text())
    os.kill(saver, signal.SIGSTOP)
    assert status_view_with(lab, f"kill -CONT {saver}")
    os.kill(saver, signal.SIGCONT)
    lab.write("saved", "")
    job.ends()
    assert status(lab)["state"] == "ended"


def test_a_debugger_pauses_the_watch(lab, gloo):
    gloo("""
        dist.barrier()
        if rank == 0:
            breakpoint()
        dist.barrier()
    """)
    job = lab.start(f"{TWO} --hang-timeout 4 job.py", stdin=subprocess.PIPE)
    status_view_with(lab, "debugger")
    eventually(lambda: max(s["seconds_ago"] for s in status(lab)["scene"]["lanes"][-1]["steps"][-1:]) > 6)
    job.process.communicate(b"continue\n")
    job.ends()


@pytest.mark.parametrize("order", [1, -1])
def test_a_device_that_works_through_its_queue_is_not_timed_as_one_wait(lab, order):
    """Without the allowance for a busy device, only the steps that finish can prevent the timeout."""
    lab.script(f"""
        import jax, numpy as np
        jax.distributed.initialize()
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("d",)), jax.P("d"))
        state = jax.make_array_from_process_local_data(rows, np.ones((512, 512), np.float32))
        @jax.jit
        def step(state):
            state = jax.lax.fori_loop(0, 100, lambda _, x: jax.numpy.sin(x), state)
            return (state, state.mean())[::{order}]
        for _ in range(30):
            state, loss = step(state)[::{order}]
        loss.block_until_ready()
    """)
    start = "import rankrun.protocol.watch_messages as m; m.BUSY_DEVICE_SECONDS = 0; import rankrun.__main__"
    assert (
        lab.run(f"{TWO} --hang-timeout 4 job.py", command=(lab.python, "-c", start)).report["findings"] == []
    )


def test_a_jax_process_that_lags_is_named(lab):
    script = lab.script("""
        import jax
        from jax.experimental import multihost_utils
        jax.distributed.initialize()
        multihost_utils.sync_global_devices("ready")
        if rank == 1: idle()  # cause
        multihost_utils.sync_global_devices("loaded")
    """)
    job = lab.start(f"{TWO} job.py")
    job.says("[ranks-waiting]").signal(signal.SIGTERM)
    (notice,) = (f for f in job.report["findings"] if f["code"] == "ranks-waiting")
    assert notice["ranks"] == [1]
    assert marked_line(script) in [place["line"] for place in notice["locations"]]
    assert "sync_global_devices()" in notice["message"]


@pytest.mark.parametrize(
    ("action", "code", "doing"),
    [("1 / 0", 1, "raised ZeroDivisionError"), ("os.kill(os.getpid(), 11)", 139, "killed by SIGSEGV")],
)
def test_the_status_view_of_a_failure_marks_the_rank_that_failed(lab, gloo, action, code, doing):
    gloo(f"""
        for step in range(3):
            if rank == 1 and step == 2: {action}
            dist.all_reduce(torch.ones(1))
    """)
    lab.run(f"{TWO} job.py", exits=code)
    marked = [line for line in lab.run("explain").out.splitlines() if line.startswith("* rank")]
    assert [(line.split()[2], line.partition(") ")[2]) for line in marked] == [("1", doing)]
