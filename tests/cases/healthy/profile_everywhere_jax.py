"""ranks=2: every process runs the profiled pass; only the printing is gated."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SETTINGS = {"profile": True}

jax.distributed.initialize()
assert jax.process_count() == 2
rows = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), PartitionSpec("d"))
batch = jax.make_array_from_process_local_data(rows, np.ones(4, np.float32))
total = jax.jit(lambda x: x.sum())
assert float(total(batch)) == 8
if SETTINGS["profile"]:
    result = float(total(batch))
    if jax.process_index() == 0:
        print("profiled", result)
