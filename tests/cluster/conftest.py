import shlex

import pytest

from harness.hosts import Hosts
from harness.launching import RANKRUN

TRAINING_STEPS = {
    "torch": """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([[dist.get_world_size() * (rank + 1.0)]])).sum().backward()
        print("gradient", round(model.module.weight.grad.item()))
        dist.destroy_process_group()
    """,
    "jax": """
        import jax, numpy as np
        jax.distributed.initialize()
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("d",)), jax.P("d"))
        batch = jax.make_array_from_process_local_data(rows, np.full(1, rank + 1, np.float32))
        gradient = jax.jit(jax.grad(lambda weight, batch: (weight * batch).sum()))(1.0, batch)
        print("gradient", round(float(gradient)))
    """,
}


@pytest.fixture(params=TRAINING_STEPS)
def training(request, lab):
    """Writes one training step to job.py, and returns a function that checks that all ranks took it."""
    lab.script(TRAINING_STEPS[request.param])

    def check(job, ranks=3):
        assert job.ends().out.count(f"gradient {sum(range(ranks + 1))}\n") == ranks, job
        assert job.report["checks"]["symmetry"] == job.report["checks"]["reachability"] == "pass", job

    return check


@pytest.fixture
def slurm(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts"), "slurm") as hosts:
        yield hosts


@pytest.fixture
def shell(lab, slurm):
    """Starts a command line on the login node, in which `rankrun` is ours."""
    lab.write("bin/rankrun", f'#!/bin/sh\nexec {shlex.join(RANKRUN)} "$@"\n', executable=True)
    keep = (
        "bash",
        "-c",
        'exec "${@:2}" "export RANKRUN_REPORT=$RANKRUN_REPORT PATH=$PWD/bin:\\$PATH; $1"',
        "-",
    )
    return lambda line: lab.start("", line, *slurm.on(0, "bash", "-c"), command=keep)
