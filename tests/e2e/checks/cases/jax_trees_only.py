"""It uses JAX's trees and no device, on a host whose JAX_PLATFORMS names a GPU that it lacks."""

import jax

print("OK!", jax.tree_util.tree_map(lambda size: 2 * size, {"batch": 4}))
