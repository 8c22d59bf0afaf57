"""Fingerprints on simulated GPUs. Their sums do nothing, so only the window of each tensor counts there."""

import pytest

START = """
    import torch, torch.distributed as dist
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
    from torch.nn.parallel import DistributedDataParallel
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    net = torch.nn.Linear(4, 4).cuda()
"""
WRAPPERS = {
    "ddp": "DistributedDataParallel(net)",
    "fsdp": "FullyShardedDataParallel(net, sharding_strategy=ShardingStrategy.NO_SHARD)",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_replicas_and_batches_are_compared(gpu, wrapper):
    gpu.script(f"""{START}
    model = {WRAPPERS[wrapper]}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(torch.arange(64.0).view(16, 4), 2):
        model(batch.cuda())
        for parameter in model.parameters():
            parameter.data.fill_(rank)
        optimizer.step()
        torch.cuda.synchronize()
    dist.destroy_process_group()
    """)
    found = {finding["code"] for finding in gpu.run("--no-preflight --nproc 2 job.py").report["findings"]}
    assert found == {"replicas-differ", "batches-identical"}


def test_a_step_does_not_wait_for_the_gpu_and_keeps_none_of_its_memory(gpu):
    gpu.script(f"""{START}
    model = DistributedDataParallel(net)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.memory_allocated()
    torch.cuda._sleep(100 * 10**9)
    for _ in range(4):
        optimizer.step()
    queued = len(sys.modules["_rankrun.compat.torch.fingerprints"].unfinished)
    print(json.dumps([torch.cuda.current_stream().query(), torch.cuda.memory_allocated() - before, queued]))
    os._exit(0)
    """)
    assert gpu.run("--no-preflight --nproc 2 job.py").printed == [[False, 0, 4]] * 2
