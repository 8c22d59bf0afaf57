"""Under a real mpirun, which reaches the hosts through sshd."""

import shutil

import pytest

from harness import require


@pytest.fixture
def mpirun(lab, ssh):
    """mpirun runs on the first of two hosts, which have two slots each."""
    require(shutil.which("mpirun"), "needs Open MPI")
    hosts = ",".join(f"{name}:2" for name in ssh.names[1:3])
    start = ("mpirun", "--allow-run-as-root", "--bind-to", "none", "-H", hosts, "-x", "RANKRUN_REPORT")
    report = ("bash", "-c", 'exec "${@:1:7}" env "RANKRUN_REPORT=$RANKRUN_REPORT" "${@:8}"', "-")
    return lambda options, words: lab.start(
        words, command=(*report, *ssh.on(1, *start, *options.split(), *lab.rankrun))
    )


def test_a_job_trains_on_uneven_hosts(mpirun, training):
    job = mpirun("-np 3", "job.py")
    training(job)
    assert len(job.messages) == 1


def test_local_ranks_under_a_round_robin_mapping(lab, mpirun):
    lab.script("print(*map(os.environ.get, ['RANK', 'LOCAL_RANK', 'GROUP_RANK', 'GROUP_WORLD_SIZE']))")
    job = mpirun("-np 4 --map-by node", "--nnodes 2 job.py").ends()
    assert sorted(job.out.splitlines()) == ["0 0 0 2", "1 0 1 2", "2 1 0 2", "3 1 1 2"]


def test_one_launcher_on_each_host_starts_its_ranks(mpirun):
    job = mpirun("-np 2 --map-by node", "--nproc 2 --no-python printenv RANK").ends()
    assert sorted(job.out.split()) == list("0123")


def test_a_failure_is_explained_before_mpirun_ends_the_rest(lab, ssh, mpirun):
    lab.script("sys.exit(7) if rank == 2 else idle()")
    assert mpirun("-np 4", "job.py").ends(7).err.count("rank 2") == 1
    assert ssh.leftovers() == []
