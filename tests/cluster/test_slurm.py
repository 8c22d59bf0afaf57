"""On a real Slurm, whose three nodes each have four GPUs that exist only as files."""

import json
import shlex
import subprocess

import pytest

from harness import CASES, ROOT, eventually
from harness.cases import Case
from harness.launching import RANKRUN

FIRST_HOST = "$(scontrol show hostnames | head -1)"
WHO = """
    if False: import torch.distributed
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    print(json.dumps([*(int(os.environ[name]) for name in names), int(os.uname().nodename[-1])]))
"""


def batch(options, line):
    """`sbatch --wait` polls less and less often, so the script writes its own exit code to a file."""
    script = shlex.quote(f"{line}; echo $? > code")
    wait = "until [ -s code ]; do sleep 0.1; done; cat out; cat err >&2; exit $(cat code)"
    return f"sbatch --quiet -o out -e err {options} --wrap {script}; {wait}"


def layout(counts):
    positions = [(local, count, node) for node, count in enumerate(counts) for local in range(count)]
    return sorted(
        ([rank, len(positions), *position, position[2] + 1] for rank, position in enumerate(positions)),
        key=json.dumps,
    )


LAYOUTS = {
    "a task on each node": "srun -N3 rankrun job.py",
    "a batch script": batch("-N3", "rankrun job.py"),
    "several tasks on each": "srun -N2 --ntasks-per-node=2 rankrun job.py",
    "unequal counts": "srun -N2 -n3 rankrun job.py",
    "cyclic": "srun -N2 -n4 -m cyclic rankrun job.py",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_trains(shell, training, layout):
    job = shell(LAYOUTS[layout])
    training(job, ranks=4 if layout in ("several tasks on each", "cyclic") else 3)
    assert len(job.messages) == 1


def test_every_way_to_lay_out_tasks(lab, shell):
    lab.script(WHO)
    job = "rankrun"
    torchruns = f"{job} --nnodes 3 --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint {FIRST_HOST}:29500"
    for line, counts in {
        f"salloc -Q -N3 --gres=gpu:2 {job} job.py": [2, 2, 2],
        f"salloc -Q -N3 -n5 {job} job.py": [3, 1, 1],
        f"salloc -Q -N2 --ntasks-per-node=2 --gpus-per-task=1 {job} job.py": [2, 2],
        f"srun -N2 --gres=gpu:3 {job} job.py": [3, 3],
        f"srun -N3 --ntasks-per-node=2 -m cyclic {job} job.py": [2, 2, 2],
        f"srun -N3 -n5 {job} job.py": [3, 1, 1],
        f"srun -N2 --ntasks-per-node=2 --gres=gpu:2 {job} --nnodes 2 --nproc-per-node 2 job.py": [2, 2],
        f"salloc -Q -N3 srun -N2 {job} job.py": [1, 1],
        f"salloc -Q -N3 bash -c 'srun {torchruns} job.py'": [2, 2, 2],
        f"salloc -Q -N3 bash -c '{torchruns} job.py'": [2, 2, 2],
    }.items():
        assert shell(line).ends().printed == layout(counts), line


def test_each_rank_finds_its_gpu(lab, shell):
    lab.script("print(os.environ['CUDA_VISIBLE_DEVICES'].split(',')[int(os.environ['LOCAL_RANK'])])")
    for line in ("srun {} --gpus-per-task=1", "srun {} --gres=gpu:2", "salloc -Q {} --gpus-per-task=1"):
        job = shell(f"{line.format('-N2 --ntasks-per-node=2')} rankrun job.py").ends()
        assert sorted(job.out.split()) == ["0", "0", "1", "1"], line


@pytest.mark.parametrize(
    ("options", "local_ranks"),
    [
        ("-n2 --gpus-per-task=2", "0 0"),
        ("-n3 --gres=gpu:2", "0 1 2"),
        ("-n2 --gres=gpu:4 --gpu-bind=per_task:2", "0 0"),
    ],
)
def test_a_task_numbers_its_gpus_from_0_only_if_they_are_its_own(shell, options, local_ranks):
    job = shell(f"srun -N1 {options} rankrun --no-python printenv LOCAL_RANK").ends()
    assert sorted(job.out.split()) == local_ranks.split()


def test_the_local_rank_macro_counts_the_tasks_of_a_host(shell):
    job = shell("srun -N1 -n2 rankrun --no-python echo '${local_rank}'").ends()
    assert sorted(job.out.split()) == ["0", "1"]


def test_gpus_that_only_amds_variable_names(lab, shell):
    lab.script(WHO)
    as_on_amd = "sh -c 'unset CUDA_VISIBLE_DEVICES; exec rankrun job.py'"
    assert shell(f"srun -N1 --gres=gpu:3 {as_on_amd}").ends().printed == layout([3])
    each_its_own = shell(f"srun -N1 -n2 --gpus-per-task=1 {as_on_amd}").ends()
    assert [local_rank for _, _, local_rank, *_ in each_its_own.printed] == [0, 0]


def test_a_part_of_an_allocation_that_asked_for_a_total_of_gpus(shell):
    job = shell("salloc -Q -N3 --gpus=12 rankrun --nnodes 2 --no-python printenv CUDA_VISIBLE_DEVICES").ends()
    assert job.out.split() == ["0,1,2,3"] * 2


def test_a_heterogeneous_job(shell):
    ranks = "rankrun --no-python printenv WORLD_SIZE"
    assert "the heterogeneous SLURM job has 3" in shell(f"salloc -Q -N1 : -N2 {ranks}").ends().err
    whole = shell(f"salloc -Q -N1 : -N2 srun {ranks} : {ranks}").ends()
    assert (whole.out.split(), len(whole.messages)) == (["3"] * 3, 1)


def test_a_rank_inherits_its_tasks_pmi_descriptor(lab, shell):
    lab.script("""
        line = int(os.environ["PMI_FD"])
        os.write(line, b"cmd=init pmi_version=2 pmi_subversion=0\\n")
        print(os.read(line, 1000).decode().split()[:2])
    """)
    assert shell("srun -N2 --mpi=pmi2 rankrun job.py").ends().out == "['cmd=response_to_init', 'rc=0']\n" * 2


@pytest.mark.parametrize("around", ["rankrun", "the rank"])
def test_a_container_with_its_own_home_and_processes(lab, shell, around):
    wrapper = """
        #!/bin/sh
        export HOME=/mnt
        exec unshare --pid --kill-child --mount-proc sh -c 'mount -t tmpfs tmpfs "$HOME" && exec "$@"' - "$@"
    """
    lab.write("bin/contained", wrapper, executable=True)
    start = "contained rankrun" if around == "rankrun" else f"rankrun --no-python contained {lab.python}"
    healthy, faulty = Case(CASES / "healthy/train_ddp.py"), Case(CASES / "faulty/mixed_dtypes.py")
    assert shell(f"srun -N2 {start} {healthy.path}").ends().report["findings"] == []
    skip = "RANKRUN_SKIP=scan"
    faulty.assert_explained(shell(f"{skip} srun -N{faulty.header['ranks']} {start} {faulty.path}").ends(70))


def test_the_time_limit_lets_the_ranks_save(lab, slurm, shell):
    lab.script("""
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), touch(f"saved{rank}"), os._exit(0)))
        idle()
    """)
    job = shell("srun -N2 --time=10 rankrun job.py")
    lab.wait_until_idle(2)
    shell("scontrol update job=$(squeue -h -o %i) endtime=now+1").ends()
    assert "DUE TO TIME LIMIT" in job.ends(143).err
    assert job.report["outcome"] == "interrupted"
    lab.wait_for("saved0", "saved1")
    eventually(lambda: not slurm.leftovers(), slurm.leftovers)


@pytest.mark.parametrize("start", ["srun -N3 --kill-on-bad-exit=1", "salloc -Q -N3"])
def test_the_causing_ranks_code_survives(lab, shell, start):
    lab.script("sys.exit(7) if rank == 1 else idle()")
    job = shell(f"{start} rankrun job.py").ends(7)
    assert (job.cause["ranks"], job.err.count("rank-exited")) == ([1], 1)


@pytest.mark.parametrize(("output", "verdicts"), [("", 1), ("-o task%t.log", 3)])
def test_an_elastic_job_prints_its_verdict_once_on_each_console(lab, shell, output, verdicts):
    lab.script("sys.exit(7) if rank == 1 else idle()")
    last_host = "$(scontrol show hostnames | tail -1)"
    elastic = f"rankrun --no-preflight --nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint {last_host} job.py"
    job = shell(f"salloc -Q -N3 bash -c 'srun {output} {elastic}'").ends(7)
    consoles = [job.err, *(path.read_text() for path in lab.folder.glob("task*.log"))]
    assert sorted(filter(None, (text.count("[rank-exited]") for text in consoles))) == [1] * verdicts


def test_ranks_get_all_that_the_job_was_given(lab, shell):
    names = "CUDA_VISIBLE_DEVICES SLURM_CPUS_PER_TASK SLURM_JOB_NAME"
    job = shell(f"salloc -Q -N2 -G8 -c4 -J exp7 rankrun --no-python printenv {names}").ends()
    assert sorted(job.out.split()) == sorted(["0,1,2,3", "4", "exp7"] * 2)


def test_a_shell_may_be_a_node_beside_one_that_srun_starts(shell):
    node = f"rankrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {FIRST_HOST} --no-python printenv RANK"
    other = "srun -N1 -n1 -w $(scontrol show hostnames | tail -1) sh -c 'touch begun; exec \"$@\"' -"
    job = shell(batch("-N2", f"{other} {node} & until [ -e begun ]; do sleep 0.1; done; {node}; wait")).ends()
    assert sorted(job.out.split()) == ["0", "1"]


def test_the_usual_mistakes_are_named(shell):
    static = f"rankrun --nnodes 3 --master-addr {FIRST_HOST} --node-rank ${{SLURM_NODEID:-0}}"
    assert (
        shell(f"salloc -Q -N3 bash -c 'srun {static} --no-python true'").ends(78).cause["code"]
        == "duplicate-node-rank"
    )
    forgotten = shell(batch("-N3", f"{static} --join-timeout 1 --no-python true")).ends(75)
    assert "put srun in front" in forgotten.cause["fix"]
    assert (
        "started 2 tasks on this host" in shell("srun -N1 -n2 rankrun --nproc 4 --no-python true").ends(2).err
    )


def test_warning_requeue_and_cancel(lab, slurm, shell):
    lab.script("""
        attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
        signal.signal(signal.SIGUSR1, lambda *_: touch(f"warned{rank}"))
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), touch(f"saved{attempt}{rank}"), os._exit(0)))
        touch(f"began{attempt}{rank}")
        idle()
    """)
    script = lab.write(
        "job.sbatch", (ROOT / "configs/train.sbatch").read_text().replace("train.py", "job.py")
    )
    number = shell(f"sbatch --parsable -N3 --gres=none --cpus-per-task=1 {script}").ends().out.strip()

    def all_ranks(prefix):
        lab.wait_for(*(f"{prefix}{rank}" for rank in range(3)))

    all_ranks("began0")
    shell(f"scancel --signal=USR1 {number}").ends()
    all_ranks("warned")
    shell(f"scontrol requeue {number}").ends()
    all_ranks("saved0")
    eventually(
        lambda: (
            not subprocess.run(
                slurm.on(0, "scontrol", "update", f"job={number}", "starttime=now"), capture_output=True
            ).returncode
        )
    )
    all_ranks("began1")
    shell(f"scancel {number}").ends()
    all_ranks("saved1")
    eventually(lambda: not slurm.leftovers(), slurm.leftovers)


def test_two_jax_processes_in_one_task(lab, slurm):
    script = CASES / "healthy/profile_everywhere_jax.py"
    job = lab.run(f"--nproc-per-node 2 {script}", command=slurm.on(0, "srun", "-n1", *RANKRUN))
    assert "profiled 8.0" in job.out
    assert f"on {slurm.names[1]}. Checks passed" in job.err
    assert not any(check in job.err for check in ("symmetry", "reachability"))  # only passes go unnamed
