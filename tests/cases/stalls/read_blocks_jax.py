"""ranks=2 odd=1: one JAX process never gets its next batch, and the other waits for its loss."""

import os

import jax
import numpy as np

jax.distributed.initialize()
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("d",)), jax.P("d"))
batch = jax.make_array_from_process_local_data(rows, np.ones(4, np.float32))
step = jax.jit(lambda x: x.sum())
for index in range(10):
    if jax.process_index() == 1 and index == 5:
        os.read(os.pipe()[0], 1)  # cause
    float(step(batch))
