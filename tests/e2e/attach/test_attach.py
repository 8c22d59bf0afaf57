"""`rankrun attach` on real processes. Most ranks need no framework: they block in a stand-in for MPI."""

import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from harness import eventually, marked_line, require
from harness.launching import free_port
from rankrun.attach import pyspy
from rankrun.core.report import UsageError

COMM = """
import signal
from types import SimpleNamespace
comm = SimpleNamespace(barrier=signal.pause, bcast=signal.pause)
def ready(): touch(f"idle{rank}")
"""
# Starts the ranks that are named, as a launcher on one host of a job does.
LAUNCHER = """
port, size, *ranks = sys.argv[1:]
os.environ.update(MASTER_ADDR=os.getcwd(), MASTER_PORT=port)  # no other test has this address
os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=str(len(ranks)))
for local, each in enumerate(ranks):
    os.environ.update(RANK=each, LOCAL_RANK=str(local))
    subprocess.Popen([sys.executable, "job.py", "--token", "swordfish1"])
signal.pause()
"""


@pytest.fixture(autouse=True)
def may_read_processes():
    require(os.geteuid() == 0 or not pyspy._ptrace_scope(), "Yama forbids reading other processes")


def start(lab, body, ranks=(0, 1, 2), size=None):
    lab.script(COMM + body)
    lab.script(LAUNCHER, "launcher.py")
    job = lab.start("launcher.py", free_port(), size or len(ranks), *ranks, command=(lab.python,))
    lab.wait_for(*(f"idle{rank}" for rank in ranks))
    return job.process.pid


def attach(lab, pid="", **options):
    return json.loads(lab.run(f"attach --json --seconds 1 {pid}", **options).out)


def attach_until(lab, pid, code):
    """Attaches until the ranks have reached their last lines, however busy the machine is."""
    seen = []

    def has_settled():
        seen.append(attach(lab, pid))
        return [(f["code"], " working" in f["message"]) for f in seen[-1]["findings"]] == [(code, False)]

    eventually(has_settled, lambda: json.dumps(seen[-1], indent=1))
    return seen[-1], seen[-1]["findings"][0]


def cause_line(lab):
    return {"file": str(lab.folder / "job.py"), "line": marked_line(lab.folder / "job.py")}


def pids_of(answer):
    return {each["rank"]: each["pid"] for each in answer["jobs"][0]["ranks"]}


def test_the_rank_in_another_collective_is_named_with_its_line_and_no_secret(lab):
    body = """
def main(password="hunter2"):
    ready()
    if rank == 1:
        comm.bcast()  # cause
    comm.barrier()
main()
"""
    launcher = start(lab, body)
    answer, finding = attach_until(lab, launcher, "stacks-differ")
    assert (finding["ranks"], finding["locations"][0]) == ([1], cause_line(lab))
    shown = lab.run(f"attach --seconds 1 --html page.html {pids_of(answer)[2]}").out
    assert "rank 1 is in bcast at job.py:" in shown
    assert "comm.bcast()" in shown
    everything = shown + json.dumps(answer) + (lab.folder / "page.html").read_text()
    assert "swordfish1" not in everything
    assert "hunter2" not in everything


def test_two_ranks_that_differ_have_no_majority(lab):
    launcher = start(lab, "ready()\nif rank:\n    comm.bcast()\ncomm.barrier()\n", ranks=(0, 1))
    _, finding = attach_until(lab, launcher, "stacks-differ")
    assert finding["ranks"] == []
    assert "No place has a majority" in finding["message"]


def test_ranks_outside_the_collective_are_the_suspects_even_as_a_majority(lab):
    launcher = start(lab, "ready()\nif rank:\n    time.sleep(999)  # cause\ncomm.barrier()\n")
    _, finding = attach_until(lab, launcher, "rank-holds-up")
    assert (finding["ranks"], finding["locations"][0]) == ([1, 2], cause_line(lab))


def test_ranks_that_agree_point_at_the_other_hosts_and_a_stopped_or_exited_one_is_named(lab):
    launcher = start(lab, "ready()\ncomm.barrier()\n", ranks=(3, 4, 5), size=6)
    answer, finding = attach_until(lab, launcher, "stacks-agree")
    assert (finding["ranks"], answer["jobs"][0]["elsewhere"]) == ([], "0-2")
    assert "other hosts" in finding["fix"]
    rank = psutil.Process(pids_of(answer)[4])
    rank.suspend()
    _, finding = attach_until(lab, launcher, "rank-holds-up")
    assert (finding["ranks"], finding["fix"]) == ([4], f"kill -CONT {rank.pid} resumes it.")
    assert rank.status() == psutil.STATUS_STOPPED
    rank.kill()
    _, finding = attach_until(lab, launcher, "rank-holds-up")
    assert finding["message"].startswith("rank 4 is no longer running, while ranks 3,5 wait in barrier")


def test_a_job_that_works_is_not_called_hung_although_every_sample_is_at_one_line(lab):
    answer = attach(
        lab, start(lab, "ready()\nfor step in range(99999):\n    time.sleep(0.05)\n    step += 1\n")
    )
    assert answer["findings"] == []
    assert {lane["doing"] for lane in answer["scene"]["lanes"]} == {"working"}


def test_mp_spawn_has_true_ranks_and_a_stuck_worker_is_shown_but_is_no_rank(lab):
    lab.script(f"""
        import torch, torch.distributed as dist
        class Data(list):
            def __getitem__(self, index):
                if super().__getitem__(index) == 2:
                    pathlib.Path("worker.tmp").write_text(str(os.getpid()))
                    os.rename("worker.tmp", "worker")
                    time.sleep(999)  # cause
                return index
        def main(index):
            rank = 2 - index
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=3)
            for _ in torch.utils.data.DataLoader(Data([rank]), num_workers=1):
                dist.barrier()
        torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
    """)
    lab.start("job.py", command=(lab.python,))
    lab.wait_for("worker")
    answer, finding = attach_until(lab, (lab.folder / "worker").read_text(), "rank-holds-up")
    assert (list(pids_of(answer)), answer["jobs"][0]["numbering"]) == ([0, 1, 2], "variable")
    assert finding["message"].startswith("a DataLoader worker of rank 2 is sleeping")
    assert finding["locations"][0] == cause_line(lab)


def test_torchrun_is_found_from_the_shell_above_it_and_ends_well_afterwards(lab):
    lab.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        touch(f"idle{rank}")
        if rank == 0:
            while not os.path.exists("go"): time.sleep(0.05)  # cause
        dist.barrier()
    """)
    words = f"--nproc-per-node 2 --master-port {free_port()} job.py"
    job = lab.start(words, command=("sh", "-c", '"$@"; exit $?', "sh", *lab.torchrun))
    lab.wait_until_idle(2)
    _, finding = attach_until(lab, job.process.pid, "rank-holds-up")
    assert (finding["ranks"], finding["locations"][0]) == ([0], cause_line(lab))
    (lab.folder / "go").touch()
    job.ends(0)


def test_a_first_rank_that_starts_the_others_as_lightning_does_is_numbered_too(lab):
    lab.script(
        COMM
        + """
rank = int(os.environ.get("LOCAL_RANK", 0))
for other in ("1", "2") if rank == 0 else ():
    variables = dict(os.environ, LOCAL_RANK=other, NODE_RANK="1", WORLD_SIZE="6", MASTER_ADDR=os.getcwd())
    subprocess.Popen([sys.executable, "job.py"], env=variables)
ready()
comm.barrier()
"""
    )
    first = lab.start("job.py", command=(lab.python,)).process.pid
    lab.wait_until_idle(3)
    pids = pids_of(attach(lab, first))
    assert (list(pids), pids[3]) == ([3, 4, 5], first)


def test_a_rank_that_waits_for_a_busy_child_is_working(lab):
    lab.script("touch('idle0')\nwhile True: pass", "child.py")
    body = "subprocess.run([sys.executable, 'child.py'])"
    launcher = start(lab, body, ranks=(0,))
    answer = eventually(lambda: not (seen := attach(lab, launcher))["findings"] and seen)
    assert answer["scene"]["lanes"][0]["doing"] == "waiting for a child process"


def test_a_rank_that_cannot_be_known_is_not_guessed_in_silence(lab):
    """Its parent is in a pool that has loaded a framework, as xdist's workers may be. That is not its job."""
    lab.script("pathlib.Path('pid').write_text(str(os.getpid()))\nidle()")
    lab.write("libtorch.so", "stand-in")
    lab.script(
        """
        import mmap
        library = mmap.mmap(os.open("libtorch.so", os.O_RDWR), 0)
        if os.fork() and os.fork() == 0:
            subprocess.run([sys.executable, "job.py"])
        signal.pause()
        """,
        "pool.py",
    )
    lab.start("pool.py", command=(lab.python,))
    lab.wait_until_idle(1)
    answer = attach(lab, pid := (lab.folder / "pid").read_text())
    assert answer["jobs"][0]["numbering"] == "start-order"
    assert f"Process {pid} shows no rank" in answer["notes"][0]


def test_a_job_of_rankrun_points_at_status(lab):
    lab.script("idle()")
    job = lab.start("--standalone --nproc-per-node 2 job.py")
    lab.wait_until_idle(2)
    answer = attach(lab, job.process.pid)
    assert list(pids_of(answer)) == [0, 1]
    assert answer["notes"][-1].endswith(f"rankrun status {answer['jobs'][0]['run_id']}")


def test_without_a_pid_one_job_is_taken_and_several_are_listed(lab):
    alone = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc")
    require(shutil.which("unshare") and not subprocess.call([*alone, "true"]), "no pid namespaces")
    lab.script("idle()")
    lab.script(LAUNCHER, "launcher.py")
    lab.script(
        """
        for jobs in range(3):
            with open(f"{jobs}.json", "w") as file:
                subprocess.run([sys.executable, *"-m rankrun attach --json --seconds 1".split()], stdout=file)
            subprocess.Popen([sys.executable, "launcher.py", "29500", "2", "0", "1"])
            wait_for("idle0", "idle1")
            for name in ("idle0", "idle1"): os.remove(name)
        """,
        "host.py",
    )
    lab.run("host.py", command=(*alone, lab.python))
    answers = [json.loads((lab.folder / f"{jobs}.json").read_text()) for jobs in range(3)]
    assert [(each["state"], len(each["jobs"])) for each in answers] == [
        ("none", 0),
        ("live", 1),
        ("several", 2),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [("train.py", "not a process id"), ("1 2", "one process id"), ("99999999", "no process with the id")],
)
def test_bad_input_is_a_usage_error(lab, words, message):
    assert message in lab.run(f"attach {words}", exits=2).err


def test_a_program_that_py_spy_cannot_read_is_explained(lab):
    program = shutil.copy(shutil.which("sleep"), lab.folder / "python3")
    job = lab.start("999", command=(str(program),))
    assert "It reads only CPython" in lab.run(f"attach --seconds 1 {job.process.pid}", exits=2).err


def test_a_missing_permission_is_explained(lab):
    require(os.geteuid() == 0 and shutil.which("setpriv"), "only root can give up a capability")
    launcher = start(lab, "ready()\ncomm.barrier()\n", ranks=(0,))
    limited = ("setpriv", "--bounding-set=-sys_ptrace", *lab.rankrun)
    assert "--cap-add SYS_PTRACE" in lab.run(f"attach {launcher}", command=limited, exits=2).err


@pytest.mark.parametrize(
    ("owner", "scope", "seccomp", "cause"),
    [
        ("1001", 1, "0", "another user (uid 1001)"),
        ("1000", 1, "0", "sysctl kernel.yama.ptrace_scope=0"),
        ("1000", 3, "0", "until the host reboots"),
        ("1000", 0, "2", "seccomp"),
        ("1000", 0, "0", "not dumpable"),
    ],
)
def test_each_cause_of_a_denial_has_its_own_fix(owner, scope, seccomp, cause):
    ours = {"Uid": "1000 1000 1000 1000", "CapEff": "0", "Seccomp": seccomp}
    assert cause in pyspy.explain_denial(ours, {"Uid": f"{owner} {owner}", "Pid": "7"}, scope)


def test_a_py_spy_that_hangs_is_given_up(lab, monkeypatch):
    lab.write("py-spy", "#!/bin/sh\nexec sleep 999\n")
    (hanging := lab.folder / "py-spy").chmod(0o755)
    monkeypatch.setattr(pyspy, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(pyspy.UnreadableError, match="did not answer"):
        pyspy.dump(str(hanging), os.getpid())


def test_a_missing_py_spy_names_the_extra(lab, monkeypatch):
    monkeypatch.setenv("PATH", str(lab.folder))
    monkeypatch.setattr(sys, "executable", str(lab.folder / "python"))
    monkeypatch.setattr(sys, "argv", ["rankrun"])
    monkeypatch.setattr(pyspy.sysconfig, "get_path", lambda _: str(lab.folder))
    with pytest.raises(UsageError, match=r"pip install 'rankrun\[attach\]'"):
        pyspy.find_py_spy()
