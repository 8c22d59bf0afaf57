"""A program's inputs and outputs as devices hold them: a random key, for one, is an array of numbers."""

from typing import Any

import numpy

from rankrun.rehearsal.worker.jax.arrays import Array
from rankrun.rehearsal.worker.jax.internals import KeyArray, core, dtypes, shardings

Slot = tuple[Any, Any]  # an abstract value and its sharding


def physical(aval: Any, sharding: Any) -> Slot:
    if dtypes.issubdtype(aval.dtype, dtypes.extended):
        return core.physical_aval(aval), shardings.physical_sharding(aval, sharding)
    if aval.dtype == dtypes.float0:
        return aval.update(dtype=numpy.dtype(bool)), sharding
    return aval, sharding


def bare(argument: Any) -> Any:
    argument = argument._refs._buf if isinstance(argument, core.Ref) else argument
    return getattr(argument, "_base_array", argument)


def logical(made: Array, aval: Any) -> Any:
    if dtypes.issubdtype(aval.dtype, dtypes.prng_key):
        return KeyArray(aval.dtype._impl, made)
    return numpy.zeros(aval.shape, dtypes.float0) if aval.dtype == dtypes.float0 else made
