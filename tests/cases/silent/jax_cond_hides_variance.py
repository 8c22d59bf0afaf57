"""ranks=2: lax.cond on a per-device condition is typed as replicated inside shard_map, so gradients are not summed, replicas drift and the job exits 0. Reported at https://github.com/jax-ml/jax/issues/40823."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize()
mesh = Mesh(np.array(jax.devices()), ("data",))


@jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
def forward(weights, x):
    return x @ jax.lax.cond(x.mean() > 0, lambda w: w * 0.5, lambda w: w * 1.5, weights)  # cause


@jax.jit
def update(weights, x):
    return weights - 0.05 * jax.grad(lambda w: jnp.mean((forward(w, x) - x[:, :1]) ** 2))(weights)


weights = jax.device_put(np.full((4, 1), 0.5, "float32"), NamedSharding(mesh, P()))
rng = np.random.default_rng(jax.process_index())
for _ in range(60):
    x = jax.make_array_from_process_local_data(
        NamedSharding(mesh, P("data")), rng.normal(size=(8, 4)).astype("float32")
    )
    weights = update(weights, x).block_until_ready()
print(
    "process",
    jax.process_index(),
    "weight sum",
    np.asarray(weights.addressable_data(0)).sum(),
    "(must be equal)",
)
