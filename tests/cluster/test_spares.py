"""--spare-nodes and the checks before a restart, on four real hosts."""

import shlex
import signal

import pytest

from harness import eventually
from harness.hosts import Hosts
from harness.launching import RANKRUN

# Each rank says where it runs. On the host named in the file `bad`, it then meets an ECC error.
TRAINING = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    host, attempt = os.uname().nodename, int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    names = ("RANKRUN_START", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_JOB_NODELIST")
    print(json.dumps([attempt, rank, host, *map(os.environ.get, names)]))
    for step in range(3):
        dist.all_reduce(torch.ones(1))
        if host == pathlib.Path("bad").read_text():
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    dist.destroy_process_group()
"""
WAITING = """
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    touch(f"attempt{attempt}-rank{rank}-host{os.uname().nodename[-1]}")
    while not os.path.exists("go"):
        if rank == 0 and os.path.exists(f"fail{attempt}"):
            sys.exit(7)
        time.sleep(0.02)
"""


@pytest.fixture
def four(request, tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts"), getattr(request, "param", "ssh"), workers=4) as hosts:
        hosts.all = f"--hosts '{hosts.names[0][:-1]}[1-4]'"
        yield hosts


def second_attempt(job):
    return [line[1:] for line in job.printed if line[0] == 1]


def test_a_spare_takes_over_from_node_0_whose_launcher_goes_on_coordinating(lab, four):
    lab.script(TRAINING)
    _, bad, second, third, spare = four.names
    lab.write("bad", bad)
    job = four.start(lab, 0, f"{four.all} --spare-nodes 1 --max-restarts 1 job.py").ends()
    assert [line[:3] for line in second_attempt(job)] == [
        [rank, host, "warm"] for rank, host in enumerate([spare, second, third])
    ]
    (incident,) = job.report["incidents"]
    assert incident["action"] == f"restarted with {spare} in place of {bad}"
    assert (incident["cause"]["code"], incident["cause"]["hosts"]) == ("rank-raised", [bad])
    assert job.report["bad_hosts"] == [bad]
    assert job.err.count("Traceback") == 1
    assert job.err.index("hardware error") < job.err.index(f"The spare {spare} takes over rank 0.")
    eventually(lambda: not four.leftovers())


@pytest.mark.parametrize("four", ["slurm"], indirect=True)
@pytest.mark.parametrize("starter", ["srun -N4", "salloc --quiet -N4"])
def test_under_slurm_the_ranks_see_a_step_without_the_spare(lab, four, starter):
    lab.script(TRAINING)
    _, first, bad, third, spare = four.names
    lab.write("bad", bad)
    line = f"{starter} {shlex.join(RANKRUN)} --spare-nodes 1 --max-restarts 1 job.py"
    job = lab.start("", line, command=four.on(0, "bash", "-c")).ends()
    hosts = [first, spare, third]
    assert second_attempt(job) == [
        [rank, host, "warm", str(rank), "3", ",".join(hosts)] for rank, host in enumerate(hosts)
    ]
    assert job.err.count("takes over") == 1


def test_the_network_is_checked_before_a_restart(lab, four):
    lab.script(WAITING)
    job = four.start(lab, 0, f"{four.all} --spare-nodes 1 --max-restarts 1 --skip scan job.py")
    lab.wait_for("attempt0-rank0-host1", "attempt0-rank1-host2")
    four.drop(2, "tcp flags syn")
    lab.write("fail0", "")
    lab.wait_for("attempt1-rank0-host1", "attempt1-rank1-host4", "attempt1-rank2-host3")
    lab.write("go", "")
    assert job.ends().report["incidents"][0]["action"].endswith(f"in place of {four.names[2]}")


def test_spares_replace_a_host_that_is_cut_off_and_one_whose_launcher_is_killed(lab, four):
    lab.script(WAITING)
    words = f"{four.all} --spare-nodes 2 --max-restarts 2 --skip scan job.py"
    job = four.start(lab, 0, words, "env", "RANKRUN_HOST_TIMEOUT=6")
    lab.wait_for("attempt0-rank0-host1", "attempt0-rank1-host2")
    four.cut(2)
    lab.wait_for("attempt1-rank0-host1", "attempt1-rank1-host3")
    four.signal(3, "remote_node", signal.SIGKILL)
    lab.wait_for("attempt2-rank0-host1", "attempt2-rank1-host4")
    lab.write("go", "")
    assert [incident["cause"]["code"] for incident in job.ends().report["incidents"]] == ["host-lost"] * 2
    assert job.report["bad_hosts"] == four.names[2:4]


def test_a_host_that_cannot_be_started_uses_up_a_spare(lab, four):
    lab.script(WAITING)
    lab.write("go", "")
    four.signal(2, "sshd", signal.SIGKILL)
    job = four.start(lab, 0, f"{four.all} --spare-nodes 1 --max-restarts 1 --skip scan job.py").ends()
    lab.wait_for("attempt0-rank0-host1", "attempt0-rank1-host3", "attempt0-rank2-host4")
    assert (job.cause["code"], job.cause["hosts"]) == ("host-left-out", [four.names[2]])
    assert "no spare left" in job.err
