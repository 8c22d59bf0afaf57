"""ranks=2: a new head is drawn from unseeded numpy on each host and declared replicated, so the hosts train different models and the job exits 0. Reported at https://github.com/google/flax/issues/607."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize()
mesh = Mesh(np.array(jax.devices()), ("data",))
params = {"body": np.eye(4, dtype="float32")}
params["head"] = np.random.normal(0, 0.3, (4, 1)).astype("float32")  # cause
params = jax.tree.map(lambda p: jax.make_array_from_process_local_data(NamedSharding(mesh, P()), p), params)


@jax.jit
def update(params, x):
    grads = jax.grad(lambda p: jnp.mean((jnp.tanh(x @ p["body"]) @ p["head"] - x[:, :1]) ** 2))(params)
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)


rng = np.random.default_rng(jax.process_index())
for _ in range(60):
    x = jax.make_array_from_process_local_data(
        NamedSharding(mesh, P("data")), rng.normal(size=(8, 4)).astype("float32")
    )
    params = jax.block_until_ready(update(params, x))
print(
    "process",
    jax.process_index(),
    "head sum",
    np.asarray(params["head"].addressable_data(0)).sum(),
    "(must be equal)",
)
