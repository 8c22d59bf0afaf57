"""Makes `xmp.spawn` and `torch_xla.launch` run their function in the ranks that are already started."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...import_hooks import AT_START

# The environment variables that identify one rank: torchrun's, and those that torch-xla derives on import.
_RANK_VARIABLES = (
    "TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE RANK LOCAL_RANK NEURON_PJRT_PROCESS_INDEX "
    "NEURON_PJRT_WORLD_SIZE NEURON_RT_VISIBLE_CORES PJRT_LOCAL_PROCESS_RANK PJRT_LOCAL_PROCESS_COUNT "
    "RANKRUN_NPROC"
).split()
_POD_VARIABLES = ("MASTER_PORT", "MASTER_ADDR", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_DEVICE_COUNTS = {"CPU": "CPU_NUM_DEVICES", "NEURON": "NEURONCORE_NUM_DEVICES"}


def adapt(pjrt: Any) -> None:
    spawn, initialize_alone = pjrt.spawn, pjrt.initialize_singleprocess

    @functools.wraps(spawn)
    def spawn_once(fn: Any, nprocs: Any = None, start_method: str = "spawn", args: Any = ()) -> Any:
        if nprocs == 1 or "LOCAL_RANK" not in AT_START:
            return spawn(fn, nprocs, start_method, args)
        # A job of one rank, or the only rank of a TPU host, spawns one process per device as usual.
        is_alone_on_a_tpu = AT_START["LOCAL_WORLD_SIZE"] == "1" and pjrt.runtime.device_type() == "TPU"
        if AT_START["WORLD_SIZE"] == "1" or is_alone_on_a_tpu:
            with _as_without_a_launcher():
                return spawn(fn, nprocs, start_method, args)
        run_in_place(pjrt, lambda index: fn(index, *args))
        return None

    @functools.wraps(initialize_alone)
    def initialize_unless_spmd() -> None:
        """Skips the setup by which `xla://` confines a lone process to one chip, since SPMD uses all."""
        if not (pjrt.runtime.is_spmd() and sys._getframe(1).f_code.co_filename.endswith("/rendezvous.py")):
            initialize_alone()

    pjrt.spawn, pjrt.initialize_singleprocess = spawn_once, initialize_unless_spmd


@contextlib.contextmanager
def _as_without_a_launcher() -> "Iterator[None]":
    """Hides the rank's environment variables, or each spawned child would think it is this rank.

    The environment is restored afterwards, including any change that the spawn made.
    """
    before = dict(os.environ)
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    # The launcher's store occupies MASTER_PORT. On a pod, the children's own store is on process 0, which
    # need not be on node 0.
    job_variables = ("MASTER_PORT",) if AT_START["WORLD_SIZE"] == "1" else _POD_VARIABLES
    for name in (name for name in job_variables if os.environ.get(name) == AT_START[name]):
        del os.environ[name]
    if mask := AT_START.get("RANKRUN_NEURON_MASK") or AT_START.get("NEURON_RT_VISIBLE_CORES"):
        os.environ["NEURON_RT_VISIBLE_CORES"] = mask
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def import_pjrt() -> Any:
    """torch-xla's private module that starts the runtime, for `run_in_place`."""
    from torch_xla._internal import pjrt

    return pjrt


def run_as_spawned(fn: "Callable[..., Any]", args: "tuple[Any, ...]") -> "dict[int, Any] | None":
    """Calls `fn(index, *args)` on each of this rank's devices, and returns the results by index.

    Returns None without calling it if torch-xla is not installed, or is in SPMD mode.
    """
    try:
        pjrt = import_pjrt()
    except ImportError:
        return None
    if pjrt.runtime.is_spmd():
        return None
    if os.environ["WORLD_SIZE"] == "1":
        return {0: pjrt._run_singleprocess(fn, 0, *args)}
    return run_in_place(pjrt, lambda index: fn(index, *args))


def run_in_place(pjrt: Any, work: "Callable[[int], Any]") -> "dict[int, Any]":
    """Sets up the runtime as a child of `xmp.spawn` would, and returns each device's result by its index."""
    runtime = pjrt.runtime
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    pjrt.initialize_multiprocess(local_rank, local_size)
    devices = runtime.addressable_device_count()
    # On the CPU each process is a world of its own, whose ordinals start at 0.
    first = int(os.environ["RANK"]) * devices if runtime.device_type() == "CPU" else 0
    results = {}

    def on_this_device() -> None:
        index = first + runtime.global_ordinal()
        results[index] = work(index)

    if devices > 1:
        pjrt._run_thread_per_device(local_rank, local_size, on_this_device, lambda *_: None)
    else:  # stay on the main thread, which can handle signals
        runtime._init_world_size_ordinal()
        on_this_device()
    return results


def adapt_launch(module: Any) -> None:
    """Makes `torch_xla.launch` set up the runtime.

    Under torchrun it does not, so each rank has world size 1.
    """
    launch = module.launch
    signature = inspect.signature(launch)

    @functools.wraps(launch)
    def launch_as_replica(*arguments: Any, **options: Any) -> None:
        pjrt = import_pjrt()
        call = signature.bind(*arguments, **options)
        call.apply_defaults()
        given, has_started = call.arguments, module.torch_xla._XLAC._xla_runtime_is_initialized
        if pjrt.runtime.is_spmd():
            launch(*arguments, **options)
        elif os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
            run_in_place(pjrt, lambda _: launch(*arguments, **options))
        elif _should_use_all_devices(pjrt.runtime.device_type()) and not has_started():
            nprocs = 1 if given.get("debug_single_process") else None
            pjrt.spawn(given["fn"], nprocs, given["start_method"], given["args"])
        else:
            launch(*arguments, **options)

    module.launch = launch_as_replica


def _should_use_all_devices(device: str) -> bool:
    """Whether this one rank should spawn a process per device, as it would under plain Python.

    A user who explicitly asks for one rank gets what torchrun gives.
    """
    if AT_START.get("RANKRUN_NPROC") != "default":
        return False
    has_several = os.environ.get(_DEVICE_COUNTS.get(device, ""), "1") != "1"
    return device == "TPU" or (has_several and AT_START["WORLD_SIZE"] == "1")
