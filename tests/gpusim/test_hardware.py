"""The benchmark and the choice of NCCL's network, on simulated GPUs."""

import pytest

from harness.hardware import on_an_infiniband_host

# The simulator computes only small products, and the benchmark chooses those if there is little memory.
SMALL_GPUS = {"GPUSIM_DEVICES": "2", "GPUSIM_CONTEXT_MIB": "0", "GPUSIM_MEMORY_MIB": "120"}
PRINT_SETTINGS = """
    import torch, torch.distributed as dist
    dist.init_process_group("nccl")
    print([name for name in os.environ if name.startswith("NCCL_DEBUG")])
"""


def test_every_gpu_is_benchmarked_and_a_corrupt_one_is_named(gpu):
    job = gpu.run("check --benchmark --skip matmul-slow", env={**SMALL_GPUS, "GPUSIM_CORRUPT": "1"}, exits=78)
    assert [(each["code"], each["ranks"]) for each in job.report["findings"]] == [("matmul-wrong", [1])]
    measured = job.report["benchmark"]
    assert [(each["device"], each["correct"]) for each in measured["matmul"]] == [
        ("GPU 0", True),
        ("GPU 1", False),
    ]
    assert (measured["backend"], [each["correct"] for each in measured["all_reduce"]]) == ("nccl", [True])


@pytest.mark.parametrize(("network", "codes"), [("Socket", ["nccl-uses-sockets"]), ("IB", [])])
def test_sockets_on_hosts_with_infiniband(network, codes, gpu):
    gpu.script(PRINT_SETTINGS)
    environments = [
        {"GPUSIM_NET": network, "NCCL_HOSTID": str(node), "CUDA_VISIBLE_DEVICES": str(node)}
        for node in (0, 1)
    ]
    for node in gpu.nodes(
        "job.py", "job.py", env=environments, command=on_an_infiniband_host(gpu, gpu.rankrun)
    ):
        assert [each["code"] for each in node.ends().report["findings"]] == codes
        assert (node.out, "NCCL INFO" in node.err) == ("[]\n", False)
