"""The warnings about wrong results, on other releases. One job has a fault of each kind."""

import pytest

from harness.stacks import STACKS, use_stack

TORCH = """
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler
    dist.init_process_group("gloo")
    samples, net = torch.arange(32.0).view(16, 2) / 32, torch.nn.Linear(2, 1)
    net.bias.requires_grad_(False)
    model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.1)
    net.bias.requires_grad_(True)
    split = DataLoader(samples, 2, sampler=DistributedSampler(samples, seed=rank))
    for loader in (DataLoader(samples, 4), split, split):
        for batch in loader:
            model(batch).square().sum().backward()
            optimizer.step()
    totals = {"loss": 1.0, f"class {rank}": 2.0}
    for key in totals:
        dist.all_reduce(torch.tensor(totals[key]))
    dist.barrier()
"""
JAX = """
    import jax, numpy
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    jax.distributed.initialize()
    def share(data, *axes):
        sharding = NamedSharding(Mesh(numpy.array(jax.devices()), "data"), PartitionSpec(*axes))
        return jax.make_array_from_process_local_data(sharding, data.astype("float32"))
    def _step(weights, batch): return weights + batch.sum(0)
    step = jax.jit(_step, donate_argnums=0)
    weights = share(numpy.full(4, 100 * rank))
    for index in range(10):
        weights = step(weights, share(numpy.full((1, 4), index), "data")).block_until_ready()
"""


def codes(lab, stack, script):
    lab.script(script)
    return {
        f["code"] for f in use_stack(lab, stack).run("--no-preflight --nproc 2 job.py").report["findings"]
    }


@pytest.mark.parametrize("stack", STACKS)
def test_torch(lab, stack):
    of_data = {"batches-identical", "samplers-differ", "sampler-epoch-unset"}
    assert codes(lab, stack, TORCH) == {"replicas-differ", "metric-names-differ", *of_data}


@pytest.mark.parametrize("stack", [name for name, stack in STACKS.items() if stack.jax])
def test_jax(lab, stack):
    assert codes(lab, stack, JAX) == {"replicas-differ", "batches-identical"}
