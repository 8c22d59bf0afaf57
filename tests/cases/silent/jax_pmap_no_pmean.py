"""ranks=2: a pmapped step applies each device's own gradient with no pmean, so replicas drift apart and the job exits 0. Reported at https://github.com/HenryNdubuaku/nanodl/issues/12."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

jax.distributed.initialize()


@functools.partial(jax.pmap, axis_name="devices")
def update(weights, x, y):
    loss, grads = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
    return weights - 0.05 * grads, jax.lax.pmean(loss, "devices")  # cause


local = jax.local_device_count()
weights = np.full((local, 4, 1), 0.5, "float32")
rng = np.random.default_rng(jax.process_index())
for _ in range(60):
    weights, loss = update(weights, rng.normal(size=(local, 8, 4)), rng.normal(size=(local, 8, 1)))
    loss.block_until_ready()
print(
    "process",
    jax.process_index(),
    "weight sum",
    np.asarray(weights.addressable_data(0)).sum(),
    "(must be equal)",
)
