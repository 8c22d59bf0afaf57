"""Takes over JAX's way from a traced program to something that can be called."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax import compilers, devices
from rankrun.rehearsal.worker.jax.compilers import Request
from rankrun.rehearsal.worker.jax.executables import Executable
from rankrun.rehearsal.worker.jax.execution import Execution
from rankrun.rehearsal.worker.jax.internals import core, pxla
from rankrun.rehearsal.worker.jax.traits import Traits, traits_of


class _Lowering(NamedTuple):
    traits: Traits
    donated: tuple[bool, ...]
    memory_kinds: list[str | None]  # of the outputs
    is_for_tpu: bool
    again_for_tpu: Callable[[], Any]


# By lowered module.
_lowerings: "weakref.WeakKeyDictionary[Any, _Lowering]" = weakref.WeakKeyDictionary()


def adapt() -> None:
    pxla.lower_sharding_computation = functools.partial(_lower, pxla.lower_sharding_computation)
    pxla._cached_compilation = _put_off_compiling
    pxla.UnloadedMeshExecutable.build_unsafe_call = lambda unloaded: Execution(
        unloaded, _lowerings[unloaded.xla_executable.request.module].donated
    )


def _lower(lower: Callable[..., Any], jaxpr: Any, *arguments: Any, **options: Any) -> Any:
    """Steps and kernels are lowered for the TPU. All else is for the CPU, which compiles much sooner."""
    traits, asked_for = traits_of(jaxpr, arguments[-1]), options.pop("lowering_platforms")

    def lower_for(platform: str) -> Any:
        if platform == "tpu" or asked_for:
            return lower(jaxpr, *arguments, lowering_platforms=asked_for or ("tpu",), **options)
        with devices.as_cpu():
            return lower(jaxpr, *arguments, lowering_platforms=("cpu",), **options)

    is_for_tpu = compilers.has_tpu_compiler() and (traits.is_step or traits.has_kernels)
    if traits.has_kernels and journal.role.kind == "tpu" and not is_for_tpu:
        raise NotImplementedError(f"Pallas kernels need the TPU compiler: {compilers.why_no_tpu_compiler()}")
    lowered = lower_for("tpu" if is_for_tpu else "cpu")
    if is_for_tpu and lowered._device_list and not devices.is_the_targets(lowered._device_list[0]):
        is_for_tpu, lowered = False, lower_for("cpu")
    donated = tuple(lowered._donated_invars)
    _lowerings[lowered._hlo] = _Lowering(
        traits, donated, _memory_kinds(lowered.compile_args), is_for_tpu, lambda: lower_for("tpu")
    )
    return lowered


def _memory_kinds(facts: Mapping[str, Any]) -> list[str | None]:
    tokens: list[str | None] = [None] * len(facts["ordered_effects"])
    return tokens + [
        getattr(sharding, "memory_kind", None) or core.mem_space_to_kind(aval.memory_space)
        for aval, sharding in zip(facts["global_out_avals"], facts["out_shardings"], strict=True)
    ]


def _put_off_compiling(
    module: Any,
    name: str,
    is_tupled: bool,
    open_inputs: tuple[bool, ...],
    open_outputs: tuple[bool, ...],
    callbacks: tuple[Any, ...],
    backend: Any,
    device_list: Any,
    options: tuple[tuple[str, Any], ...],
    profiler: Any,
) -> Executable:
    lowering = _lowerings[module]
    request = Request(
        module,
        tuple(device_list),
        is_tupled,
        open_inputs,
        open_outputs,
        callbacks,
        options,
        lowering.is_for_tpu,
    )

    def for_tpu() -> Request:
        lowered = lowering.again_for_tpu()
        facts = lowered.compile_args
        return dataclasses.replace(
            request,
            module=lowered._hlo,
            is_tupled=facts["tuple_args"],
            callbacks=tuple(facts["host_callbacks"]),
            is_for_tpu=True,
        )

    return Executable(name, request, lowering.traits, lowering.memory_kinds, for_tpu)
