"""--requeue on a real Slurm. It looks at time limits only every 30 s, so just one test waits for that."""

import json
import re
import subprocess
import time

import pytest

from harness import eventually

# It saves on a warning signal and exits with the code in its argument. After a requeue it finishes at once.
SAVES_AND_RESUMES = """
    checkpoint = f"saved-{os.environ['RANKRUN_JOB_ID']}-{rank}"
    if os.environ.get("SLURM_RESTART_COUNT"):
        sys.exit(print("resumed" if os.path.exists(checkpoint) else "began again", "on", os.uname().nodename))
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, lambda *_: (touch(checkpoint), os._exit(int(sys.argv[1]))))
    pathlib.Path(f"task-on-{os.uname().nodename}").write_text(os.environ["SLURM_TASK_PID"])
    touch(f"idle-{os.environ['SLURM_JOB_ID']}-{rank}")
    idle()
"""
# The same, but on the hosts in $BAD it saves and meets an ECC error.
MEETS_BAD_HOSTS = f"""
    if os.uname().nodename in os.environ["BAD"]:
        touch(f"saved-{{os.environ['RANKRUN_JOB_ID']}}-{{rank}}")
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    {SAVES_AND_RESUMES}
"""
RANKRUN = "rankrun --requeue --no-preflight --report report-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.json"


class Job:
    def __init__(self, lab, slurm, number):
        self._lab, self._slurm, self.id = lab, slurm, number

    def __repr__(self):
        return f"{self.run('scontrol', 'show', 'job', self.id)}\n{self.output}"

    def run(self, *argv):
        return subprocess.run(self._slurm.on(0, *argv), capture_output=True, text=True).stdout

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", self.id))[1]

    @property
    def output(self):
        return (self._lab.folder / f"{self.id}.out").read_text()

    @property
    def codes(self):
        """Those in the report of its first run."""
        report = json.loads((self._lab.folder / f"report-{self.id}-0.json").read_text())
        return [finding["code"] for finding in report["findings"]]

    def runs(self, ranks):
        self._lab.wait_for(*(f"idle-{self.id}-{rank}" for rank in range(ranks)))
        return self

    def is_requeued(self):
        eventually(lambda: self.field("Restarts") == "1", self.__repr__)
        return self

    def ends(self):
        def has_ended():
            if (state := self.field("JobState")) == "PENDING" and self.field("Reason") == "BeginTime":
                time.sleep(2)  # shorter than Slurm's own wait, but long enough for a new credential
                self.run("scontrol", "update", f"job={self.id}", "starttime=now")
            return state not in ("PENDING", "RUNNING", "COMPLETING")

        eventually(has_ended, self.__repr__)
        return self


@pytest.fixture
def submit(lab, slurm, shell):
    lab.script(SAVES_AND_RESUMES)

    def submit(options, line):
        script = lab.write(
            "job.sbatch", f"#!/bin/bash\n#SBATCH --open-mode=append -o %j.out {options}\n{line}\n"
        )
        return Job(lab, slurm, shell(f"sbatch --parsable {script}").ends().out.strip())

    return submit


def test_jobs_are_requeued_at_their_time_limit_and_resume(submit):
    warned = {
        submit("-N2 -t2 --signal=USR1@80", f"srun --kill-on-bad-exit=1 {RANKRUN} job.py 3"): 2,
        submit("-N2 -t2 --signal=USR2@80", f"{RANKRUN} job.py 0"): 2,
        submit("-N1 -t2 --signal=USR1@80", f"{RANKRUN} --standalone job.py 0"): 1,
        submit("-N2 -t2 --signal=B:USR1@80", f"exec {RANKRUN} job.py 0"): 2,
    }
    # Without a warning signal, rankrun goes by the clock.
    unwarned = submit("-N1 -t2", f"scontrol update job=$SLURM_JOB_ID endtime=now+30\n{RANKRUN} job.py 0")
    assert "began again" in unwarned.is_requeued().ends().output
    assert "Unless sbatch was given a warning signal" in unwarned.output
    for job, ranks in warned.items():
        job.is_requeued().ends()
        assert (job.output.count("resumed on"), job.output.count("[job-requeued]")) == (ranks, 1), job
        assert (job.field("Restarts"), job.field("JobState"), job.codes[-1]) == (
            "1",
            "COMPLETED",
            "job-requeued",
        )


def test_jobs_that_end_for_other_reasons_are_not_requeued(submit):
    finished = submit("-t2 --signal=USR1@1", f"{RANKRUN} --no-python true")
    broken = submit("-t2 --signal=USR1@1", f"{RANKRUN} --no-python false")
    cancelled = submit("-t2 --signal=USR1@1", f"srun {RANKRUN} job.py 0")
    signalled_by_hand = submit("-t60 --signal=USR1@300", f"srun {RANKRUN} job.py 0")
    forbidden = submit("-t5 --signal=USR1@241 --no-requeue", f"srun {RANKRUN} job.py 0")
    cancelled.runs(1).run("scancel", cancelled.id)
    for job in (signalled_by_hand, forbidden):
        job.runs(1).run("scancel", "--signal=USR1", job.id)
    for job, codes in {
        finished: [],
        broken: ["rank-exited"],
        cancelled: ["interrupted"],
        signalled_by_hand: ["not-requeued"],
        forbidden: ["requeue-limited", "not-requeued"],
    }.items():
        assert (job.ends().field("Restarts"), job.codes) == ("0", codes), job


def test_one_task_of_an_array_is_requeued_alone(lab, slurm, submit):
    last = submit("--array=0-1 -t5 --signal=USR1@241", f"srun {RANKRUN} job.py 0")  # it has the array's id
    first = Job(lab, slurm, str(int(last.id) + 1)).runs(1)
    last.runs(1).run("scancel", "--signal=USR1", f"{last.id}_1")
    eventually(lambda: "JOB REQUEUE" in last.output, last.__repr__)
    assert last.run("squeue", "-h", "-j", f"{last.id}_1", "-O", "RestartCnt").strip() == "1"
    assert first.field("Restarts") == "0"


@pytest.mark.parametrize(("start", "lost"), [("srun", 1), ("", 2)], ids=["the coordinator", "under a driver"])
def test_a_lost_host_is_excluded(lab, slurm, submit, start, lost):
    job = submit("-N2", f"{start} {RANKRUN} job.py 0").runs(2)
    task = (lab.folder / f"task-on-{slurm.names[lost]}").read_text()
    subprocess.run(slurm.on(lost, "bash", "-c", f"kill -KILL {task}"), check=True)
    job.is_requeued().ends()
    assert (job.field("ExcNodeList"), job.field("JobState")) == (slurm.names[lost], "COMPLETED"), job
    assert f"began again on {slurm.names[3]}" in job.output


def test_a_job_comes_back_without_its_bad_host_unless_it_could_not_start(lab, slurm, submit):
    lab.script(MEETS_BAD_HOSTS)
    _, _, bad, other = slurm.names
    lines = (f"srun {RANKRUN}", f"{RANKRUN} --max-restarts 3")
    jobs = [submit("-N2", f"BAD={bad} {line} job.py 0") for line in lines]
    needs_all = submit("-N3", f"BAD={bad} {RANKRUN} --max-restarts 1 job.py 0")
    for job in jobs:
        job.is_requeued().ends()
        assert (job.field("ExcNodeList"), job.field("JobState")) == (bad, "COMPLETED"), job
        assert (f"resumed on {other}" in job.output, "restarting" in job.output) == (True, False), job
    assert needs_all.ends().field("Restarts") == "0"
    assert {"host-kept", "not-requeued"} <= set(needs_all.codes), needs_all


def test_a_requeue_at_the_time_limit_excludes_a_host_that_was_replaced(lab, slurm, submit):
    lab.script(MEETS_BAD_HOSTS)
    bad = slurm.names[1]
    line = f"BAD={bad} srun {RANKRUN} --spare-nodes 1 --max-restarts 1 job.py 3"
    job = submit("-N2 -t5 --signal=USR1@241", line).runs(1)
    job.run("scancel", "--signal=USR1", job.id)
    job.is_requeued()
    eventually(lambda: job.field("ExcNodeList") == bad, job.__repr__)


def test_lightning_saves_and_requeues_by_itself(lab, submit):
    lab.script("""
        import torch, lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
            def on_train_start(self):
                print("starts at step", self.global_step)
            def training_step(self, batch, _):
                if self.global_step == 2 and "SLURM_RESTART_COUNT" not in os.environ:
                    touch(f"idle-{os.environ['SLURM_JOB_ID']}-{rank}")
                    idle()
                return self.layer(batch).sum()

        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = lightning.Trainer(accelerator="cpu", num_nodes=2, strategy="ddp", max_steps=4, **quiet)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 1)))
    """)
    job = submit("-N2 --ntasks-per-node=1", "srun rankrun job.py").runs(2)
    job.run("scancel", "--signal=USR1", job.id)
    job.is_requeued().ends()
    assert (job.field("Restarts"), job.field("JobState")) == ("1", "COMPLETED"), job
    assert (job.output.count("starts at step 2"), job.output.count("Handling auto-requeue")) == (2, 1), job


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_a_rank_gets_slurms_signal_once(lab, submit, name):
    lab.script(f"""
        heard = []
        signal.signal(signal.SIG{name}, lambda *_: heard.append(1))
        touch(f"idle-{{os.environ['SLURM_JOB_ID']}}-{{rank}}")
        while not heard: time.sleep(0.01)
        time.sleep(1)
        print("signals:", len(heard))
    """)
    # With --batch, the signal reaches only the launcher.
    for line, options in {"srun rankrun": (), "exec rankrun": ("--batch",)}.items():
        job = submit("-N1", f"{line} --no-preflight job.py").runs(1)
        job.run("scancel", f"--signal={name}", *options, job.id)
        assert "signals: 1" in job.ends().output, job


def test_a_signal_that_kills_the_ranks_is_not_said_to_be_withheld(lab, submit):
    lab.script("touch(f\"idle-{os.environ['SLURM_JOB_ID']}-{rank}\"); idle()")
    job = submit("-N2", "srun rankrun --no-preflight --nproc-per-node 2 job.py").runs(4)
    job.run("scancel", "--signal=USR1", job.id)
    assert "killed by SIGUSR1" in job.ends().output
    assert "did not forward" not in job.output
