"""`rankrun wrap` before a command that starts its processes itself, or that is not distributed."""

import json
import subprocess

import pytest

from harness import eventually
from harness.launching import free_port

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "vocab_size": 32000,
}
RANK = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    dist.all_reduce(total := torch.ones(1))
    print(total.item(), os.environ.get("RANKRUN_HERE_PROFILE"))
"""


def test_a_command_sees_the_environment_and_the_descriptors_that_it_has_alone(lab, runs):
    lab.script("print(json.dumps([dict(os.environ), sys.argv[1], open(sys.argv[2]).read()]))")
    command = "python job.py '${local_rank}' <(echo piped)"
    alone = subprocess.check_output(["bash", "-c", command], env=lab.environ, cwd=lab.folder)
    job = lab.run("-c", f"rankrun wrap {command}", command=["bash"])
    (before, *given), (after, *got) = json.loads(alone), *job.printed
    changed = {name for name in {*before, *after} if before.get(name) != after.get(name)}
    assert {name for name in changed if not name.startswith("RANKRUN_")} <= {"PYTHONPATH", "_"}
    assert got == given == ["${local_rank}", "piped\n"]
    assert job.err == ""
    assert job.report["check_notes"]["scan"] == "no process of the command joined a torch process group"
    assert runs() == ["ok"]


def test_a_command_that_fails_is_restarted(lab):
    job = lab.run("wrap --max-restarts 1 sh -c 'echo tried; exit 3'", exits=3)
    assert (job.out, job.report["run"]["restarts"]) == ("tried\ntried\n", 1)
    assert job.cause["message"].startswith("the command (")
    assert job.cause["ranks"] == []
    assert "running the command again (failure 1 of 1)" in job.err


def test_a_command_that_passes_on_its_scripts_failure_is_not_blamed(lab):
    lab.write("train.py", "raise KeyError('no data')")
    lab.script("subprocess.run([sys.executable, 'train.py'], check=sys.argv[1] == 'check'); raise OSError")
    assert "raised KeyError at train.py:1" in lab.run("wrap python job.py check", exits=1).cause["message"]
    assert "raised OSError at job.py" in lab.run("wrap python job.py ignore", exits=1).cause["message"]


def test_background_processes_outlive_the_command_and_can_still_print(lab):
    lab.write("go.sh", "(until test -e go; do echo waiting; sleep 0.05; done; echo late) &")
    subprocess.run(
        ["sh", "-c", "rankrun wrap sh go.sh > log 2>&1"],
        env=lab.environ,
        cwd=lab.folder,
        check=True,
        timeout=60,
    )
    assert "its background processes go on" in (lab.folder / "log").read_text()
    lab.write("go", "")
    eventually(lambda: (lab.folder / "log").read_text().endswith("late\n"))
    eventually(lambda: not lab.processes())


def test_a_deadlock_stops_the_command_only_when_its_other_job_has_ended(lab):
    lab.script(
        """
        import torch, torch.distributed as dist, torch.multiprocessing as mp

        def work(rank, job, size):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/{job}", rank=rank, world_size=size)
            dist.barrier()
            touch(job + "-has-joined")
            wait_for(*{"healthy": ["warned"], "deadlocked": ["healthy-has-joined"]}.get(job, []))
            if job == "deadlocked" and rank == 2:
                dist.broadcast(torch.ones(1), 0)
            dist.all_reduce(torch.ones(1))
            print(job)

        mp.start_processes(work, ("alone", 1), 1, start_method="fork")
        for job in "deadlocked", "healthy":
            mp.start_processes(work, (job, 3), 3, join=False, start_method="fork")
        time.sleep(1000)
        """
    )
    job = lab.start("wrap --no-preflight python -u job.py").says("once its other job has ended")
    lab.write("warned", "")
    job.ends(70)
    assert job.out.count("healthy") == 3
    assert (job.cause["code"], job.cause["ranks"]) == ("collective-mismatch", [2])


def test_a_command_goes_on_after_a_job_that_has_crashed_on_a_mismatch(lab):
    lab.script(RANK.replace("ones(1)", "ones(10_000 ** int(sys.argv[2]))"))
    ranks = 'for rank in 0 1; do python job.py "file://$PWD/store" $rank & done; wait'
    lab.write("go.sh", f"{ranks}; until test -e go; do sleep 0.1; done")
    job = lab.start("wrap --no-preflight sh go.sh").says("That job has ended, and the command goes on.")
    lab.write("go", "")
    assert (job.ends().cause["code"], job.cause["severity"]) == ("collective-data-mismatch", "warning")


def test_ranks_elsewhere_are_unharmed_by_exported_variables_and_are_said_not_to_be_watched(lab):
    lab.script(RANK)
    address = f"tcp://127.0.0.1:{free_port()}"
    here = lab.start(f"wrap --flag profile --gate profile=1 --tee 3 python job.py {address} 1")
    exported = {"RANKRUN_WRAP": "/nowhere/wrap", "RANKRUN_HOOK": "0:1:/nowhere/hook"}
    site = lab.run("wrap printenv PYTHONPATH").out.strip()
    there = lab.start(f"job.py {address} 0", command=["python"], env={**exported, "PYTHONPATH": site})
    assert (there.ends().out, there.err) == ("2.0 None\n", "")
    assert here.ends().out == "2.0 1\n"
    assert here.cause["code"] == "watch-limited"
    assert "watches rank 1 here, and not rank 0" in here.cause["message"]
    assert "--tee has no effect" in here.err
    assert here.report["run"]["world_size"] == 2
    assert here.report["checks"]["scan"] == "pass"
    assert here.report["check_notes"]["reachability"] == "the command starts its processes itself"


def test_a_job_that_cannot_fit_is_stopped_before_it_trains(lab):
    lab.write("config.json", json.dumps(LLAMA_70B))
    lab.script(RANK.replace("world_size=2", "world_size=1"))
    job = lab.run(
        f"wrap --model config.json --device h100 python job.py file://{lab.folder}/store 0", exits=78
    )
    assert (job.out, job.report["outcome"], job.report["checks"]["memory"]) == ("", "refused", "fail")
    assert "refused, and the command was stopped" in job.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name the command to wrap"),
        ("nonesuch", "cannot find the command 'nonesuch'"),
        ("A=1 true", "set A before `rankrun wrap`"),
        ("'echo a'", "without quotes"),
        ("job.py", "write: rankrun wrap python job.py"),
        ("--nproc-per-node 2 true", "--nproc-per-node: the wrapped command decides this"),
        ("--hosts a,b true", "--hosts: rankrun wrap starts nothing on other hosts"),
        ("--tee 7 true", "--tee: expected"),
    ],
)
def test_what_makes_no_sense_is_refused(lab, words, message):
    lab.script("")
    assert message in lab.run(f"wrap {words}", exits=2).err


def test_a_dry_run_starts_nothing(lab):
    assert "touch started" in lab.run("wrap --dry-run touch started").out
    assert not (lab.folder / "started").exists()
