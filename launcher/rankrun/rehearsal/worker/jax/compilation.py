"""Classifies and compiles JAX programs, for the CPU or for a TPU slice that is not attached."""

import fcntl
import functools
import hashlib
import importlib.util
import inspect
import json
import math
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

from rankrun.inrank.compat.jax import programs
from rankrun.inrank.recorder import Call
from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.jax import tpu_slices
from rankrun.rehearsal.worker.jax.arrays import MAX_KNOWN_ELEMENTS, Array
from rankrun.rehearsal.worker.jax.devices import is_local
from rankrun.rehearsal.worker.jax.internals import bridge, compiler, core, jax, pxla, xla

# --- What kind of program a jaxpr is ---


_MODEL_PRIMITIVES = {"dot_general", "conv_general_dilated", "ragged_dot_general", "pallas_call"}
# The most equations that one of JAX's own functions traces to, when a script calls it eagerly.
_MAX_EAGER_EQUATIONS = 100


@dataclass
class ProgramTraits:
    """What a traced program shows about itself before it is compiled."""

    primitives: Counter[str]
    title: str = ""  # set where JAX's name for the program would mean nothing to the user
    max_elements: int = 0
    differentiates: bool = False
    has_simulated_constants: bool = False
    is_eager: bool = False  # one of JAX's own functions, called outside any jitted function
    is_step: bool = False  # a training step

    @property
    def is_small(self) -> bool:
        return self.max_elements <= MAX_KNOWN_ELEMENTS

    @property
    def is_model(self) -> bool:
        is_long = self.primitives.total() > _MAX_EAGER_EQUATIONS
        return not _MODEL_PRIMITIVES.isdisjoint(self.primitives) or (is_long and not self.is_eager)

    @property
    def has_callbacks(self) -> bool:
        return any("callback" in name or name == "debug_print" for name in self.primitives)

    @property
    def has_kernels(self) -> bool:
        return "pallas_call" in self.primitives


def traits_of(closed: Any, donated: Sequence[bool]) -> ProgramTraits:
    traits = ProgramTraits(Counter())
    _visit(closed, traits, set())
    source = closed.jaxpr.debug_info.func_filename or ""
    if source.endswith("/pmap.py"):
        traits.title = _pmapped_function_name()
    elif not source or source.startswith(f"{jax.__path__[0]}/"):
        traits.is_eager = not (traits.has_kernels or traits.differentiates)
    elif closed.jaxpr.debug_info.func_name == "<lambda>":
        traits.title = f"the lambda at {os.path.basename(source)}:{closed.jaxpr.debug_info.func_lineno}"
    inputs, outputs = _float_shapes(closed.in_avals), _float_shapes(closed.out_avals)
    updates_state = bool(outputs) and 2 * _elements(inputs & outputs) >= _elements(outputs)
    updates_in_place = any(isinstance(aval, jax.ref.AbstractRef) for aval in closed.in_avals)
    traits.is_step = not traits.is_eager and (
        (traits.differentiates and (updates_state or updates_in_place))
        or (updates_state and any(donated) and traits.is_model)
    )
    return traits


def _pmapped_function_name() -> str:
    """The name of the function given to pmap, which hides it inside a function of its own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.endswith("/pmap.py") and "infer_params" in frame.f_locals:
            hidden = inspect.getclosurevars(frame.f_locals["infer_params"]).nonlocals
            if "wrapped_fun" in hidden:
                return str(hidden["wrapped_fun"].debug_info.func_name)
    return "pmap"


def _float_shapes(avals: Sequence[Any]) -> Counter[tuple[int, ...]]:
    arrays = (aval for aval in avals if isinstance(aval, core.ShapedArray))
    return Counter(aval.shape for aval in arrays if jax.numpy.issubdtype(aval.dtype, jax.numpy.inexact))


def _elements(shapes: Counter[tuple[int, ...]]) -> int:
    return sum(math.prod(shape) * count for shape, count in shapes.items())


def _visit(program: Any, traits: ProgramTraits, seen: set[int]) -> None:
    jaxpr = getattr(program, "jaxpr", program)
    if id(jaxpr) in seen:
        return
    seen.add(id(jaxpr))
    constants = list(getattr(program, "consts", ()))
    variables = [*jaxpr.constvars, *jaxpr.invars]
    for equation in jaxpr.eqns:
        traits.primitives[equation.primitive.name] += 1
        traits.differentiates = traits.differentiates or "transpose(" in str(equation.source_info.name_stack)
        variables += equation.outvars
        constants += [each.val for each in equation.invars if isinstance(each, core.Literal)]
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else (parameter,):
                if isinstance(getattr(inner, "jaxpr", inner), core.Jaxpr):
                    _visit(inner, traits, seen)
    sizes = (math.prod(getattr(variable.aval, "shape", ())) for variable in variables)
    traits.max_elements = max(traits.max_elements, max(sizes, default=0))
    for constant in constants:
        data = getattr(constant, "_base_array", constant)
        traits.has_simulated_constants |= isinstance(data, Array) and data.contents.is_simulated


# --- The compilers ---


# libtpu asks a metadata server for these unless they are set.
_OFFLINE_TPU_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no chip is opened, so there is none to lock
}
# The code is rarely run, and optimising it does not change its buffers.
_FAST_COMPILE_OPTIONS = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


@dataclass(frozen=True)
class CompileRequest:
    """The arguments that JAX would pass to its compiler."""

    module: Any
    devices: tuple[Any, ...]
    is_tupled: bool
    unspecified_inputs: tuple[bool, ...]  # the compiler chooses their shardings
    unspecified_outputs: tuple[bool, ...]
    callbacks: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    is_for_tpu: bool


@functools.cache
def why_no_tpu_compiler() -> str:
    """Why the TPU compiler cannot be used, or empty if it can."""
    config = recorder.config
    if not tpu_slices.shape_of(config.chip, config.device_count):
        return f"no single slice of {config.device_count} {config.chip} chips is known"
    if not (importlib.util.find_spec("libtpu") or os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", ""))):
        return "libtpu is not installed"
    return ""


def has_tpu_compiler() -> bool:
    return recorder.config.kind == "tpu" and not why_no_tpu_compiler()


def topology_name() -> str:
    """The slice as libtpu names it, such as v5e:4x4."""
    config = recorder.config
    shape: tuple[int, ...] = tpu_slices.shape_of(config.chip, config.device_count) or ()
    if config.chip not in tpu_slices.MEGACORE_CHIPS:
        shape = shape[:2]
    return f"{config.chip}:{'x'.join(map(str, shape))}"


def compile_program(request: CompileRequest) -> Any:
    if request.is_for_tpu:
        devices = [_tpu_devices()[tuple(device.coords)] for device in request.devices]
        return _compile(request, devices, dict(request.options))
    return _compile(request, cpus_for(request), dict(_FAST_COMPILE_OPTIONS))


def cpus_for(request: CompileRequest) -> list[Any]:
    """The first CPU devices, as many as the program uses, so that it compiles the same on every rank."""
    return list(request.devices[0].client.devices()[: len(request.devices)])


def _compile(request: CompileRequest, devices: list[Any], compiler_options: dict[str, Any]) -> Any:
    client = devices[0].client
    options = pxla.create_compile_options(
        request.module,
        request.is_tupled,
        request.unspecified_inputs,
        request.unspecified_outputs,
        client,
        numpy.array(devices, object),
        compiler_options,
    )
    return compiler.backend_compile_and_load(
        client, request.module, xla.DeviceList(tuple(devices)), options, list(request.callbacks)
    )


@functools.cache
def _tpu_devices() -> dict[tuple[int, ...], Any]:
    os.environ.update(_OFFLINE_TPU_ENVIRONMENT)
    settings: dict[str, Any] = {"chip_config_name": "megacore"} if recorder.config.chip == "v4" else {}
    if recorder.config.device_count == 1:
        settings["chips_per_host_bounds"] = (1, 1, 1)
    devices = bridge.make_pjrt_tpu_topology(topology_name(), **settings)._make_compile_only_devices()
    return {tuple(device.coords): device for device in devices}


# --- Summaries of compiled programs ---


_SIZES = ("argument", "output", "temp", "alias")


class Summary(NamedTuple):
    """What the rehearsal needs from a compiled program.

    Shardings are serialised as hex. `oom_error` is the TPU compiler's error if the program does not fit in
    HBM.
    """

    input_shardings: list[str]
    output_shardings: list[str]
    collectives: str  # the HLO lines that are collectives
    sizes: dict[str, int]
    oom_error: str = ""


def _summary_of(request: CompileRequest, compile_it: Callable[[], Any]) -> Summary:
    """The first rank to get here compiles the program, and the others read its summary from a file."""
    if recorder.config.world_size == 1:
        return _summarise(request, compile_it)
    path = os.path.join(recorder.config.directory, f"{_fingerprint(request)}.program")
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if text := file.read():
            return Summary(*json.loads(text))
        summary = _summarise(request, compile_it)
        file.write(json.dumps(summary))
        return summary


def _fingerprint(request: CompileRequest) -> str:
    text = request.module.operation.get_asm(enable_debug_info=False, large_elements_limit=1024)
    device_ids = [device.id for device in request.devices] if len(request.devices) > 1 else []
    settings = (
        device_ids,
        request.unspecified_inputs,
        request.unspecified_outputs,
        request.options,
        request.is_for_tpu,
    )
    return hashlib.sha256(f"{settings}{text}".encode()).hexdigest()


def _summarise(request: CompileRequest, compile_it: Callable[[], Any]) -> Summary:
    try:
        executable = compile_it()
    except RuntimeError as error:
        if request.is_for_tpu and "RESOURCE_EXHAUSTED" in str(error):
            return Summary([], [], "", {}, str(error))
        raise
    stats = executable.get_compiled_memory_stats()
    sizes = {name: getattr(stats, f"{name}_size_in_bytes") for name in _SIZES}
    if len(request.devices) == 1:
        return Summary([], [], "", sizes)
    lines = (line for module in executable.hlo_modules() for line in module.to_string().splitlines())
    collectives = [line for line in lines if "replica_groups=" in line or "source_target_pairs=" in line]
    inputs, outputs = (
        [sharding.SerializeToString().hex() for sharding in shardings or ()]
        for shardings in (executable.get_parameter_shardings(), executable.get_output_shardings())
    )
    return Summary(inputs, outputs, "\n".join(collectives), sizes)


# --- Executables ---


class Executable:
    """What JAX gets in place of an executable. It is compiled only when something needs the result."""

    def __init__(
        self,
        name: str,
        request: CompileRequest,
        traits: ProgramTraits,
        memory_kinds: list[str | None],
        for_tpu: Callable[[], CompileRequest],
    ) -> None:
        self.name = re.sub(r"^p?jit[(_]|\)$", "", name)
        self.request, self.traits, self._for_tpu = request, traits, for_tpu
        self._memory_kinds = memory_kinds

    @functools.cached_property
    def real(self) -> Any:
        return compile_program(self.request)

    @functools.cached_property
    def summary(self) -> Summary:
        return _raise_if_oom(_summary_of(self.request, lambda: self.real))

    @functools.cached_property
    def tpu_summary(self) -> Summary:
        if self.request.is_for_tpu:
            return self.summary
        request = self._for_tpu()
        return _raise_if_oom(_summary_of(request, lambda: compile_program(request)))

    @functools.cached_property
    def collective(self) -> tuple[list[int], Call] | None:
        """If the program spans several processes: those that must run it together, and its call."""
        processes = [device.process_index for device in self.request.devices]
        if len(set(processes)) == 1 or recorder.config.rank not in processes:
            return None
        return programs.cross_process_collectives(
            self.name, self.summary.collectives, processes, recorder.config.rank
        )

    def get_parameter_shardings(self) -> list[Any]:
        return [_parse_sharding(each) for each in self.summary.input_shardings]

    def get_output_shardings(self) -> list[Any]:
        return [_parse_sharding(each) for each in self.summary.output_shardings]

    def get_output_memory_kinds(self) -> list[list[str | None]]:
        return [self._memory_kinds]

    def local_devices(self) -> list[Any]:
        return list(filter(is_local, self.request.devices))

    def get_compiled_memory_stats(self) -> Any:
        return self.real.get_compiled_memory_stats()

    def cost_analysis(self) -> Any:
        return self.real.cost_analysis()

    def hlo_modules(self) -> Any:
        return self.real.hlo_modules()


def _raise_if_oom(summary: Summary) -> Summary:
    if summary.oom_error:
        first_paragraph = " ".join(summary.oom_error.split("\n\n")[0].split())
        recorder.out_of_memory(first_paragraph)
        raise jax.errors.JaxRuntimeError(first_paragraph)
    return summary


def _parse_sharding(text: str) -> Any:
    sharding = xla.OpSharding()
    sharding.ParseFromString(bytes.fromhex(text))
    return sharding
