"""Takes over JAX's runtime: placing arrays on devices, lowering programs, and calling them."""

import dataclasses
import functools
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.jax import memory, multihost
from rankrun.rehearsal.worker.jax.arrays import (
    UNKNOWN,
    Array,
    Contents,
    ShardedAval,
    assemble,
    contents_of,
    current_line,
    placeholder,
    to_logical,
    to_physical,
    unwrap,
)
from rankrun.rehearsal.worker.jax.compilation import (
    CompileRequest,
    Executable,
    ProgramTraits,
    cpus_for,
    has_tpu_compiler,
    traits_of,
    why_no_tpu_compiler,
)
from rankrun.rehearsal.worker.jax.devices import as_cpu, is_target_device
from rankrun.rehearsal.worker.jax.internals import (
    RealArray,
    array,
    core,
    dtypes,
    jax,
    mlir,
    pxla,
    real_device_put,
    shardings,
    xla,
)
from rankrun_preflight.ranksets import format_ranks

# --- Placing arrays ---


def patch_placement() -> None:
    """Makes JAX create and move our arrays wherever it would its own."""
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
    xla.batched_copy_array_to_devices_with_sharding = lambda arrays, _, shardings, copy_semantics: list(
        map(_copy, arrays, shardings, copy_semantics)
    )
    xla.reorder_shards = lambda old, sharding, _: old.view(old.aval, sharding, True, old.contents)
    xla.array_result_handler = _ResultHandler


@dataclasses.dataclass(frozen=True)
class _ResultHandler:
    """Gives an array, or a list of shards, its final type and sharding."""

    aval: Any
    sharding: Any
    committed: bool
    _skip_checks: bool = False
    finish: Callable[[Array], Any] = lambda created: created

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
        contents = assemble(aval, sharding, shards, devices)
    created = Array.create(aval, sharding, committed, contents)
    memory.report_outside_programs(created)
    return created


def _move_all(
    arrays: Sequence[Array], shardings: Sequence[Any], _: Any, copy_semantics: Sequence[Any]
) -> list[Array]:
    return list(map(_move, arrays, shardings, copy_semantics))


def _move(old: Array, sharding: Any, copy_semantics: Any) -> Array:
    if not (old.is_fully_addressable or old.sharding.is_equivalent_to(sharding, old.ndim)):
        raise NotImplementedError("Cannot reshard an input that is not fully addressable")
    return _copy(old, sharding, copy_semantics)


def _copy(old: Array, sharding: Any, copy_semantics: Any) -> Array:
    old._check_if_deleted()
    aval = core.update_aval_with_sharding(old.aval, sharding)
    must_copy = copy_semantics == xla.ArrayCopySemantics.ALWAYS_COPY
    if not must_copy and old.sharding.is_equivalent_to(sharding, old.ndim):
        new = old.view(aval, sharding, True, old.contents)
    else:
        new = Array.create(aval, sharding, True, old.contents)
        memory.report_outside_programs(new)
    if copy_semantics == xla.ArrayCopySemantics.DONATE_INPUT:
        old.delete()
    return new


def _as_constant(constant: Array, aval: Any) -> Any:
    if constant.contents.value is not None or not constant.is_fully_addressable:
        return array._array_mlir_constant_handler(constant, aval)
    # Without a barrier the compiler would constant-fold the placeholder, and its memory would not be counted.
    return jax._src.lib.mlir.dialects.hlo.OptimizationBarrierOp([mlir.ir_constant(constant.value)]).results[0]


# --- Lowering programs ---


class _Lowering(NamedTuple):
    traits: ProgramTraits
    donated: tuple[bool, ...]
    memory_kinds: list[str | None]  # of the outputs
    is_for_tpu: bool
    lower_for_tpu: Callable[[], Any]


# The keys are lowered MLIR modules.
_lowerings: "weakref.WeakKeyDictionary[Any, _Lowering]" = weakref.WeakKeyDictionary()


def patch_compilation() -> None:
    """Takes over the path from a traced program to something that can be called."""
    pxla.lower_sharding_computation = functools.partial(_lower, pxla.lower_sharding_computation)
    pxla._cached_compilation = _defer_compilation
    pxla.UnloadedMeshExecutable.build_unsafe_call = lambda unloaded: Execution(
        unloaded, _lowerings[unloaded.xla_executable.request.module].donated
    )


def _lower(lower: Callable[..., Any], jaxpr: Any, *arguments: Any, **options: Any) -> Any:
    """Lowers steps and Pallas kernels for the TPU, and the rest for the CPU, which compiles faster."""
    traits, requested = traits_of(jaxpr, arguments[-1]), options.pop("lowering_platforms")

    def lower_for(platform: str) -> Any:
        if platform == "tpu" or requested:
            return lower(jaxpr, *arguments, lowering_platforms=requested or ("tpu",), **options)
        with as_cpu():
            return lower(jaxpr, *arguments, lowering_platforms=("cpu",), **options)

    is_for_tpu = has_tpu_compiler() and (traits.is_step or traits.has_kernels)
    if traits.has_kernels and recorder.config.kind == "tpu" and not is_for_tpu:
        raise NotImplementedError(f"Pallas kernels need the TPU compiler: {why_no_tpu_compiler()}")
    lowered = lower_for("tpu" if is_for_tpu else "cpu")
    if is_for_tpu and lowered._device_list and not is_target_device(lowered._device_list[0]):
        is_for_tpu, lowered = False, lower_for("cpu")
    donated = tuple(lowered._donated_invars)
    _lowerings[lowered._hlo] = _Lowering(
        traits, donated, _memory_kinds(lowered.compile_args), is_for_tpu, lambda: lower_for("tpu")
    )
    return lowered


def _memory_kinds(compile_args: Mapping[str, Any]) -> list[str | None]:
    tokens: list[str | None] = [None] * len(compile_args["ordered_effects"])
    return tokens + [
        getattr(sharding, "memory_kind", None) or core.mem_space_to_kind(aval.memory_space)
        for aval, sharding in zip(
            compile_args["global_out_avals"], compile_args["out_shardings"], strict=True
        )
    ]


def _defer_compilation(
    module: Any,
    name: str,
    is_tupled: bool,
    unspecified_inputs: tuple[bool, ...],
    unspecified_outputs: tuple[bool, ...],
    callbacks: tuple[Any, ...],
    backend: Any,
    device_list: Any,
    options: tuple[tuple[str, Any], ...],
    profiler: Any,
) -> Executable:
    lowering = _lowerings[module]
    request = CompileRequest(
        module,
        tuple(device_list),
        is_tupled,
        unspecified_inputs,
        unspecified_outputs,
        callbacks,
        options,
        lowering.is_for_tpu,
    )

    def for_tpu() -> CompileRequest:
        lowered = lowering.lower_for_tpu()
        compile_args = lowered.compile_args
        return dataclasses.replace(
            request,
            module=lowered._hlo,
            is_tupled=compile_args["tuple_args"],
            callbacks=tuple(compile_args["host_callbacks"]),
            is_for_tpu=True,
        )

    return Executable(name, request, lowering.traits, lowering.memory_kinds, for_tpu)


# --- Calling programs ---


class Execution:
    """A callable for a compiled program. It records each call, and computes or simulates the outputs."""

    def __init__(self, unloaded: Any, donated: Sequence[bool]) -> None:
        self.name = unloaded.name
        self._unloaded, self._donated = unloaded, donated
        self._executable: Executable = unloaded.xla_executable
        self._inputs = list(map(to_physical, unloaded.input_avals, unloaded.input_shardings))
        self._outputs = list(map(to_physical, unloaded.output_avals, unloaded.output_shardings))
        traits = self._executable.traits
        self._updated_inputs = _match_outputs_to_inputs(self._inputs, self._outputs) if traits.is_step else {}
        names = unloaded.all_args_info.debug_info.arg_names or ()
        kept = [name for position, name in enumerate(names) if position in unloaded.kept_var_idx]
        state = {
            position: kept[position] if position < len(kept) else ""
            for position in self._updated_inputs.values()
        }
        self._meter = memory.Meter(self._executable, self._inputs, self._outputs, donated, state)

    def __call__(self, *given: Any) -> list[Any]:
        unloaded, traits = self._unloaded, self._executable.traits
        arguments = [each for position, each in enumerate(given) if position in unloaded.kept_var_idx]
        if unloaded.mut:
            arguments += unloaded.mut.in_mut
        arrays = list(map(unwrap, arguments))
        self._meter.report(arrays)
        values = self._results(self._exchange([contents_of(each) for each in arrays]))
        lines = self._output_lines(arrays)
        for argument, is_donated in zip(arrays, self._donated, strict=False):
            if is_donated and isinstance(argument, Array):
                argument.delete()
        created = [
            Array.create(aval, sharding, unloaded.committed, contents, line)
            for (aval, sharding), contents, line in zip(self._outputs, values, lines, strict=True)
        ]
        if traits.is_step:
            recorder.step()
        elif traits.is_model:
            recorder.model_ran()
        results = list(map(to_logical, created, unloaded.output_avals))
        if not unloaded.mut:
            return results
        for position, result in zip(unloaded.mut.out_mut, results, strict=True):
            if position is not None:
                arguments[position]._refs._buf._replace_with(result)
        return [
            result for position, result in zip(unloaded.mut.out_mut, results, strict=True) if position is None
        ]

    def _exchange(self, inputs: list[Contents]) -> list[Contents]:
        """Records the program's collective, if any, and returns the inputs that all processes agree on."""
        will_run = _should_run(self._executable.traits, inputs)
        if not (collective := self._executable.collective):
            return inputs
        members, call = collective
        if len(members) < recorder.config.world_size:
            recorder.collective(f"processes {format_ranks(members)}", members, call)
            return [UNKNOWN if each.is_partial else each for each in inputs]
        return multihost.exchange_inputs(call, inputs, self._inputs, will_run)

    def _results(self, inputs: list[Contents]) -> list[Contents]:
        if _should_run(self._executable.traits, inputs):
            return _run_on_cpu(self._executable, inputs, self._inputs, self._outputs)
        is_initializer = not any(aval.ndim and aval.dtype.kind not in "iub" for aval, _ in self._inputs)
        results = [UNKNOWN] * len(self._outputs)
        for position, (aval, _) in enumerate(self._outputs):
            # A scalar integer in a training state is taken to be a step counter.
            if aval.size == 1 and aval.dtype.kind in "iu":
                count = 0 if is_initializer else 1
                updated = self._updated_inputs.get(position)
                if updated is not None and inputs[updated].value is not None:
                    count = inputs[updated].value + 1
                results[position] = Contents(numpy.full(aval.shape, count, aval.dtype))
        return results

    def _output_lines(self, arrays: Sequence[Any]) -> list[str]:
        """The line to charge each output to. Updated state stays with the line that first created it."""
        lines = [current_line()] * len(self._outputs)
        for output, argument in self._updated_inputs.items():
            if allocation := getattr(arrays[argument], "allocation", None):
                lines[output] = allocation.line
        return lines


def _match_outputs_to_inputs(inputs: Sequence[ShardedAval], outputs: Sequence[ShardedAval]) -> dict[int, int]:
    """Maps each output that updates an input to that input. Those of one shape and dtype pair up in order."""
    unmatched: defaultdict[Any, deque[int]] = defaultdict(deque)
    for position, (aval, _) in enumerate(inputs):
        unmatched[aval.shape, aval.dtype].append(position)
    candidates = (unmatched[aval.shape, aval.dtype] for aval, _ in outputs)
    return {position: matches.popleft() for position, matches in enumerate(candidates) if matches}


# --- Running small programs for real ---


_MAX_PLACEHOLDER_ELEMENTS = 1024


def _should_run(traits: ProgramTraits, inputs: Sequence[Contents]) -> bool:
    """Whether to really run a program. Small ones run, so that keys, counters and checks have real values."""
    if traits.is_step or traits.has_kernels or traits.has_callbacks or not traits.is_small:
        return False
    if not (traits.has_simulated_constants or any(each.is_simulated for each in inputs)):
        return True
    # Small arithmetic runs on placeholders too, so that a loss is finite. A while loop might not end on them.
    return (
        traits.max_elements <= _MAX_PLACEHOLDER_ELEMENTS
        and not traits.is_model
        and "while" not in traits.primitives
    )


def _run_on_cpu(
    executable: Executable,
    inputs: Sequence[Contents],
    input_avals: Sequence[ShardedAval],
    output_avals: Sequence[ShardedAval],
) -> list[Contents]:
    devices, cpus = executable.request.devices, cpus_for(executable.request)
    buffers = []
    for contents, (aval, sharding) in zip(inputs, input_avals, strict=True):
        value = placeholder(aval.shape, aval.dtype) if contents.value is None else contents.value
        if value.dtype.kind == "V" and not value.itemsize:  # float0
            value = numpy.zeros(aval.shape, bool)
        indices = sharding.devices_indices_map(aval.shape)
        shards = [numpy.array(value[indices[device]], aval.dtype) for device in devices]
        on_cpus = shardings.GSPMDSharding(cpus, sharding._to_xla_hlo_sharding(aval.ndim))
        buffers.append(real_device_put(core.ShapedArray(aval.shape, aval.dtype), on_cpus, shards, cpus, True))
    results = executable.real.execute_sharded(buffers).disassemble_into_single_device_arrays()
    is_simulated = executable.traits.has_simulated_constants or any(each.is_simulated for each in inputs)
    is_partial = any(each.is_partial for each in inputs)
    outputs = []
    for shards, (aval, sharding) in zip(results, output_avals, strict=True):
        whole, indices = numpy.empty(aval.shape, aval.dtype), sharding.devices_indices_map(aval.shape)
        for device, shard in zip(devices, shards, strict=True):
            whole[indices[device]] = shard._single_device_array_to_np_array_did_copy()[0]
        outputs.append(Contents(whole, is_simulated, is_partial and not sharding.is_fully_replicated))
    return outputs
