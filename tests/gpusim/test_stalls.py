"""Stalls of NCCL jobs on simulated GPUs, whose hosts spin while they wait, as they do with real CUDA."""

import pytest

from harness import CASES, marked_line
from harness.cases import Case

SPINNING = {"GPUSIM_SPIN": "1"}


@pytest.mark.parametrize("name", ["loader_blocks", "dead_file_system"])
def test_a_stalled_job_is_stopped_and_explained(gpu, name):
    case = Case(CASES / "stalls" / f"{name}.py")
    job = gpu.run(f"--no-preflight --stall-timeout 3 {case.words}", env=SPINNING, exits=70)
    assert (job.cause["code"], job.cause["ranks"]) == ("job-stalled", case.odd)
    assert job.cause["locations"][0]["line"] == marked_line(case.path)


def test_a_long_kernel_is_no_stall(gpu):
    gpu.script("""
        import torch, torch.distributed as dist
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        loss = torch.ones(1, device="cuda")
        dist.all_reduce(loss)
        torch.cuda._sleep(6 * 10**9 * rank)
        loss.item()
        dist.all_reduce(loss)
        loss.item()
        dist.destroy_process_group()
    """)
    assert gpu.run("--no-preflight --stall-timeout 2 --nproc 2 job.py", env=SPINNING).report["findings"] == []
