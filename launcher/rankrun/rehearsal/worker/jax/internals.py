"""The JAX modules that the rehearsal patches or uses. Most of them are private."""

from importlib import import_module
from typing import Any

jax: Any = import_module("jax")
array: Any = import_module("jax._src.array")
bridge: Any = import_module("jax._src.xla_bridge")
compiler: Any = import_module("jax._src.compiler")
core: Any = import_module("jax._src.core")
distributed: Any = import_module("jax._src.distributed")
dtypes: Any = import_module("jax._src.dtypes")
mlir: Any = import_module("jax._src.interpreters.mlir")
pxla: Any = import_module("jax._src.interpreters.pxla")
shardings: Any = import_module("jax._src.sharding_impls")
xla: Any = import_module("jax._src.lib").xla_client

KeyArray: Any = next(kind for kind in core.pytype_aval_mappings if kind.__name__ == "PRNGKeyArray")
# The originals, saved before they are patched.
RealArray: Any = xla.ArrayImpl
real_device_put: Any = xla.batched_device_put
