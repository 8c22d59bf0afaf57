"""No process of the job survives it, and no other process is touched."""

import signal
import subprocess

import pytest

from harness import eventually

STARTS_CHILDREN = """
    stubborn = "trap '' TERM INT HUP; touch child$RANK; while :; do sleep 1; done"
    subprocess.Popen(["sh", "-c", stubborn])
    daemon = stubborn.replace("child", "daemon")
    subprocess.Popen(["sh", "-c", 'sh -c "$0" &', daemon], start_new_session=True)
    wait_for(f"child{rank}", f"daemon{rank}")
"""


@pytest.mark.parametrize(("ending", "code"), [("", 0), ("sys.exit(3)", 3)])
def test_when_the_ranks_end(lab, ending, code):
    lab.script(f"{STARTS_CHILDREN}    {ending}")
    lab.run("--nproc 2 --shutdown-timeout 1 job.py", exits=code)
    assert not lab.processes()


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_when_the_launcher_is_ended(lab, signum):
    lab.script(f"{STARTS_CHILDREN}    idle()")
    (temporary := lab.folder / "tmp").mkdir()
    job = lab.start("--nproc 2 --shutdown-timeout 1 job.py", env={"TMPDIR": str(temporary)})
    lab.wait_until_idle(2)
    job.signal(signum)
    eventually(lambda: not lab.processes(), lab.processes)
    assert not list(temporary.iterdir())


def test_brief_work_in_the_background_may_finish(lab):
    lab.run("--no-python sh -c", "(sleep 1; touch uploaded) &")
    assert (lab.folder / "uploaded").exists()


def test_when_the_launcher_is_killed_during_preflight(lab):
    lab.script("import torch.distributed")
    job = lab.start("--nproc 2 job.py")
    eventually(lambda: len(lab.processes()) >= 3)
    job.signal(signal.SIGKILL)
    eventually(lambda: not lab.processes(), lab.processes)


def test_when_the_reaper_itself_is_killed(lab):
    lab.script(f"{STARTS_CHILDREN}    idle()")
    job = lab.start("job.py")
    lab.wait_until_idle(1)
    (reaper,) = [process for process in lab.processes() if process.ppid() == job.process.pid]
    reaper.kill()
    job.ends(137)
    assert not lab.processes()


def test_a_neighbour_is_left_alone(lab):
    lab.script("idle()")
    neighbour = lab.start("job.py")
    lab.wait_until_idle(1)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        lab.run("--nproc 2 --no-python false", exits=1)
        assert (neighbour.process.poll(), stranger.poll()) == (None, None)
