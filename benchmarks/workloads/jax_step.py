import os

import jax
import numpy as np
import timing

# torchrun gives JAX nothing to go by.
jax.distributed.initialize(
    f"127.0.0.1:{int(os.environ['MASTER_PORT']) % 10000 + 20000}", 2, int(os.environ["RANK"])
)
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("d",)), jax.P("d"))


def loss(weights, batch):
    for layer in weights:
        batch = jax.nn.tanh(batch @ layer)
    return (batch**2).mean()


@jax.jit
def train(weights, batch):
    return [w - 1e-6 * g for w, g in zip(weights, jax.grad(loss)(weights, batch), strict=True)]


def make_step(rows):
    batch = jax.make_array_from_process_local_data(sharding, np.ones((rows, 128), np.float32))
    weights = [np.eye(128, dtype=np.float32)] * 8

    def step():
        weights[:] = jax.block_until_ready(train(weights, batch))

    return step


timing.run(make_step, first_size=1000, steps=300)
