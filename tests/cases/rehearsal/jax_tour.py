"""Asserts what a process of a v5p-32 would see, and goes through JAX's ways to make and move arrays."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

jax.distributed.initialize()
me = jax.process_index()
assert (jax.process_count(), jax.device_count(), jax.local_device_count()) == (4, 16, 4)
assert (jax.default_backend(), jax.devices()[0].device_kind) == ("tpu", "TPU v5")
assert jax.local_devices() == jax.devices()[4 * me : 4 * me + 4]
assert jax.local_devices(backend="cpu")[0].platform == "cpu"
assert me == int(os.environ.get("RANK", me))

# Small arrays have their real values.
assert jax.random.key_data(jax.random.key(7)).tolist() == [0, 7]
assert int(jnp.arange(5).sum()) == 10
assert multihost_utils.broadcast_one_to_all(np.int32(me + 5)) == 5
multihost_utils.sync_global_devices("ready")

mesh = jax.make_mesh((4, 4), ("data", "model"))
tiles = NamedSharding(mesh, PartitionSpec("data", "model"))
made = jax.make_array_from_callback((8, 8), tiles, lambda _: np.ones((2, 2), np.float32))
assert not made.is_fully_addressable
assert [shard.data.shape for shard in made.addressable_shards] == [(2, 2)] * 4

# 16 GiB, which is never allocated.
with jax.default_device(jax.local_devices(backend="cpu")[0]):
    on_host = jnp.ones((1 << 16, 1 << 16))
with jax.set_mesh(mesh):
    large = jnp.ones(on_host.shape, out_sharding=tiles)
    assert (large * 2).sharding.is_equivalent_to(tiles, 2)
moved = jax.device_put(large, NamedSharding(mesh, PartitionSpec("model", "data")))
assert moved.addressable_shards[0].data.shape == (1 << 14, 1 << 14)
assert jax.device_put(np.ones((1024, 1024), np.float32), tiles).sharding == tiles

doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(made)
assert made.is_deleted()
