"""ranks=2 odd=0: a helper hides a process test, so only process 0 runs the profiled pass."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SETTINGS = {"profile": True}


def tracing_wanted(settings):
    return settings["profile"] and jax.process_index() == 0


@jax.jit
def normalise(x):
    return x / x.sum()


def generate(x):
    return normalise(x).block_until_ready()  # cause


jax.distributed.initialize()
rows = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), PartitionSpec("d"))
batch = jax.make_array_from_process_local_data(rows, np.ones(4, np.float32))
generate(batch)
if tracing_wanted(SETTINGS):  # cause
    generate(batch)  # cause
