"""The real launchers under `rankrun wrap`. Each job does a good step, and then rank 1 makes a wrong call."""

from harness.launching import free_port

JOB = """
import torch, torch.distributed as dist

def work(shown):
    dist.all_reduce(total := torch.ones(1))
    print("sum", total.item(), shown, flush=True)
    if dist.get_rank() == 1:
        dist.broadcast(total, 0)  # planted
    dist.all_reduce(total)
"""
JOIN = 'dist.init_process_group("gloo")\n'


def write(lab, ending):
    """Returns the number of the planted line."""
    lines = lab.write("job.py", f"import os, sys{JOB}{ending}") and (lab.folder / "job.py").read_text()
    return next(number for number, line in enumerate(lines.splitlines(), 1) if "planted" in line)


def assert_found(job, line, shown):
    assert job.ends(70).out.count(f"sum 2.0 {shown}\n") == 2, job
    assert "rank 1 called broadcast" in job.cause["message"], job
    assert line in [location["line"] for location in job.cause["locations"]]
    assert job.err.count("[collective-mismatch]") == 1
    assert "Traceback" not in job.err


def test_accelerate_with_a_deepspeed_config(trainers):
    line = write(trainers, JOIN + 'work(os.environ["ACCELERATE_DEEPSPEED_ZERO_STAGE"])')
    config = "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config:\n  zero_stage: 3\n"
    trainers.write("zero3.yaml", f"compute_environment: LOCAL_MACHINE\n{config}")
    launch = f"accelerate launch --config_file zero3.yaml --main_process_port {free_port()}"
    assert_found(trainers.start(f"wrap {launch} job.py"), line, "3")


def test_deepspeed(trainers):
    line = write(trainers, JOIN + "work(sys.argv[1][:-1])")
    launch = f"deepspeed --hostfile /dev/null --num_accelerators 2 --master_port {free_port()}"
    assert_found(trainers.start(f"wrap {launch} job.py"), line, "--local_rank=")


def test_torchtune(trainers):
    line = write(trainers, JOIN + "work(sys.argv[-1])")
    trainers.write("tiny.yaml", "{}")
    assert_found(
        trainers.start("wrap tune run --nproc_per_node 2 job.py --config tiny.yaml"), line, "tiny.yaml"
    )


def test_lightning(lab):
    ending = (
        "from lightning.fabric import Fabric\n"
        'Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(lambda f: work(f.world_size))'
    )
    line = write(lab, ending)
    assert_found(lab.start("wrap python job.py"), line, "2")
