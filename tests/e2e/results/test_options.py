"""--fail-on and --skip, a rank's identity, and what these warnings need a whole launch for."""

import pytest

from harness import marked_line

BYPASSES = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(rank)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
    for _ in range(3):
        net.module(torch.randn(2, 4)).sum().backward()  # cause
        optimizer.step()
    print(net.module.weight.tolist())
    if "idle" in sys.argv: idle()
    dist.destroy_process_group()
"""
TWO = "--no-preflight --nproc-per-node 2"


def test_the_warning_is_kept_once_and_changes_no_bit_and_can_be_skipped(lab):
    script = lab.script(BYPASSES)
    job, skipped = lab.run(f"{TWO} job.py"), lab.run(f"{TWO} --skip replicas-differ,replica-departed job.py")
    assert [finding["code"] for finding in job.report["findings"]] == ["replicas-differ"]
    assert job.cause["locations"][0]["line"] == marked_line(script)
    assert (skipped.report["findings"], skipped.printed) == ([], job.printed)


def test_a_fatal_warning_stops_a_job_on_two_nodes_gently_and_for_good(lab):
    lab.script(BYPASSES)
    for node in lab.nodes(
        "job.py idle", "--fail-on results job.py idle", options="--no-preflight --max-restarts 1"
    ):
        assert (node.ends(70).cause["code"], node.cause["severity"]) == ("replicas-differ", "error")
        assert (node.report["run"]["restarts"], node.out.count("saved")) == (0, 1)
        assert node.err.count("[replicas-differ]") == 1


def test_a_fatal_warning_fails_a_job_that_has_just_ended(lab):
    lab.script("own_rank = int(os.environ['SLURM_PROCID'])")
    job = lab.run(f"{TWO} --fail-on rank-variable-shared job.py", env={"SLURM_PROCID": "0"}, exits=70)
    assert "fatal because of --fail-on" in job.cause["message"]


def test_a_fatal_warning_of_a_check_refuses_the_job(lab):
    lab.script("""
        import torch.distributed as dist
        touch("started")
        if os.path.exists("stop") and dist.get_rank() == 0: dist.barrier()
    """)
    job = lab.run("--skip reachability --fail-on divergent-branch --nproc-per-node 2 job.py", exits=78)
    assert (job.cause["code"], job.report["checks"]["scan"]) == ("divergent-branch", "fail")
    assert not (lab.folder / "started").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--fail-on replica-differ", "replicas-differ"),
        ("--fail-on rank-slow --skip rank-slow", "rank-slow is turned off"),
        ("--fail-on divergent-branch --no-preflight", "divergent-branch is turned off"),
        ("--fail-on results --no-watch", "which --no-watch turns off"),
    ],
)
def test_what_could_never_fail_is_refused(lab, words, message):
    assert message in lab.run(f"{words} --no-python true", exits=2).err


def test_only_a_variable_that_becomes_the_rank_is_reported(lab):
    healthy = """
        task = int(os.environ["SLURM_PROCID"])
        node_rank = int(os.getenv("SLURM_PROCID"))
        rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID")))
        world_rank = int(os.environ["SLURM_PROCID"]) * 2 + int(os.environ["LOCAL_RANK"])
        print("on SLURM" if "SLURM_PROCID" in os.environ else "", dict(os.environ) and "")
        my_rank = int(os.environ["SLURM_PROCID"])
        my_rank = int(os.environ["RANK"])
        os.environ["SLURM_PROCID"], before = os.environ["RANK"], os.environ["SLURM_PROCID"]
        corrected_rank = int(os.environ["SLURM_PROCID"])
        os.environ["SLURM_PROCID"] = before
        def never_called(): rank = int(os.environ["SLURM_PROCID"])
    """
    faulty = """
        def get_rank():
            return int(os.getenv("SLURM_PROCID") or os.environ["RANK"])  # cause
        get_rank()
    """
    lab.script(healthy)
    assert lab.run(f"{TWO} job.py", env={"SLURM_PROCID": "0"}).report["findings"] == []
    script = lab.script(healthy + faulty)
    cause = lab.run(f"{TWO} job.py", env={"SLURM_PROCID": "0"}).cause
    assert (cause["code"], cause["ranks"]) == ("rank-variable-shared", [1])
    assert cause["locations"][0]["line"] == marked_line(script)
    assert lab.run("--no-preflight job.py", env={"SLURM_PROCID": "3"}).report["findings"] == []


def test_lightning_logs_different_names_in_processes_of_its_own(lab):
    script = lab.script("""
        import lightning, torch
        class Scorer(lightning.LightningModule):
            def validation_step(self, batch):
                self.log("loss", 1.0, sync_dist=True, on_step=True, batch_size=1)
                self.log(f"local {self.global_rank}", 1.0, batch_size=1)
                self.log(f"class {self.global_rank}", 1.0, sync_dist=True, batch_size=1)  # cause
        quiet = dict(logger=False, enable_progress_bar=False)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", **quiet)
        trainer.validate(Scorer(), torch.utils.data.DataLoader(range(4)), verbose=False)
    """)
    cause = lab.run(f"wrap --no-preflight {lab.python} job.py").cause
    assert (cause["code"], cause["ranks"]) == ("metric-names-differ", [1])
    assert "'class 1' with the metric 'class 0'" in cause["message"]
    assert cause["locations"][0]["line"] == marked_line(script)
