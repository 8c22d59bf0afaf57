"""Makes JAX put our arrays on devices, and move them, wherever it would its own."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rankrun.rehearsal.worker.jax import memory
from rankrun.rehearsal.worker.jax.arrays import Array, assembled
from rankrun.rehearsal.worker.jax.internals import RealArray, array, core, dtypes, jax, mlir, pxla, xla


def adapt() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("jax.") and getattr(module, "__dict__", {}).get("ArrayImpl") is RealArray:
            module.__dict__["ArrayImpl"] = Array
    xla.ArrayImpl = Array
    core.pytype_aval_mappings[Array] = core.pytype_aval_mappings[RealArray]
    dtypes.register_canonicalize_value_handler(Array, None)
    mlir.register_constant_handler(Array, _as_constant)
    pxla.shard_arg_handlers[Array] = _move_all
    xla.batched_device_put = _put
    xla.batched_block_until_ready = lambda arrays: None
    xla.batched_copy_array_to_devices_with_sharding = lambda arrays, _, shardings, copying: list(
        map(_copy, arrays, shardings, copying)
    )
    xla.reorder_shards = lambda old, sharding, _: old.view(old.aval, sharding, True, old.contents)
    xla.array_result_handler = _ResultHandler


@dataclasses.dataclass(frozen=True)
class _ResultHandler:
    """Gives an array, or its shards, their final description."""

    aval: Any
    sharding: Any
    committed: bool
    _skip_checks: bool = False
    finish: Callable[[Array], Any] = lambda made: made

    def __call__(self, given: Array | Sequence[Array]) -> Any:
        if isinstance(given, Array):
            return self.finish(given.view(self.aval, self.sharding, self.committed, given.contents))
        return self.finish(Array(self.aval, self.sharding, given, self.committed))

    def wrap(self, finish: Callable[[Array], Any]) -> "_ResultHandler":
        return dataclasses.replace(self, finish=finish)


def _put(
    aval: Any,
    sharding: Any,
    shards: Sequence[Any],
    devices: Sequence[Any],
    committed: bool = True,
    *_: Any,
    **__: Any,
) -> Array:
    if sharding.num_devices == 1 and shards and isinstance(shards[0], Array):
        contents = shards[0].contents
    else:
        contents = assembled(aval, sharding, shards, devices)
    made = Array.made(aval, sharding, committed, contents)
    memory.report_outside_programs(made)
    return made


def _move_all(
    arrays: Sequence[Array], shardings: Sequence[Any], _: Any, copying: Sequence[Any]
) -> list[Array]:
    return list(map(_move, arrays, shardings, copying))


def _move(old: Array, sharding: Any, copying: Any) -> Array:
    if not (old.is_fully_addressable or old.sharding.is_equivalent_to(sharding, old.ndim)):
        raise NotImplementedError("Cannot reshard an input that is not fully addressable")
    return _copy(old, sharding, copying)


def _copy(old: Array, sharding: Any, copying: Any) -> Array:
    old._check_if_deleted()
    aval = core.update_aval_with_sharding(old.aval, sharding)
    if copying != xla.ArrayCopySemantics.ALWAYS_COPY and old.sharding.is_equivalent_to(sharding, old.ndim):
        new = old.view(aval, sharding, True, old.contents)
    else:
        new = Array.made(aval, sharding, True, old.contents)
        memory.report_outside_programs(new)
    if copying == xla.ArrayCopySemantics.DONATE_INPUT:
        old.delete()
    return new


def _as_constant(constant: Array, aval: Any) -> Any:
    if constant.contents.value is not None or not constant.is_fully_addressable:
        return array._array_mlir_constant_handler(constant, aval)
    # Else the compiler would fold the stand-in away, and its memory with it.
    return jax._src.lib.mlir.dialects.hlo.OptimizationBarrierOp([mlir.ir_constant(constant.value)]).results[0]
