"""Compiles a lowered program, for the CPU or for a TPU slice that is not there."""

import functools
import importlib.util
import os
from dataclasses import dataclass
from typing import Any

import numpy

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax import slices
from rankrun.rehearsal.worker.jax.internals import bridge, compiler, pxla, xla

# libtpu looks these up on a metadata server unless it is given them.
_WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no chip is opened, so there is none to lock
}
# The code is hardly run, and its quality does not change the buffers.
_HURRY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


@dataclass(frozen=True)
class Request:
    """What JAX would hand its compiler."""

    module: Any
    devices: tuple[Any, ...]
    is_tupled: bool
    open_inputs: tuple[bool, ...]  # whose shardings the compiler is to choose
    open_outputs: tuple[bool, ...]
    callbacks: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    is_for_tpu: bool


@functools.cache
def why_no_tpu_compiler() -> str:
    role = journal.role
    if not slices.shape_of(role.chip, role.cores):
        return f"no single slice of {role.cores} {role.chip} chips is known"
    if not (importlib.util.find_spec("libtpu") or os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", ""))):
        return "libtpu is not installed"
    return ""


def has_tpu_compiler() -> bool:
    return journal.role.kind == "tpu" and not why_no_tpu_compiler()


def topology() -> str:
    role = journal.role
    shape = slices.shape_of(role.chip, role.cores) or ()
    return f"{role.chip}:{'x'.join(map(str, shape if role.chip in slices.TWO_CORES_A_DEVICE else shape[:2]))}"


def compiled(request: Request) -> Any:
    if request.is_for_tpu:
        devices = [_tpus()[tuple(device.coords)] for device in request.devices]
        return _compile(request, devices, dict(request.options))
    return _compile(request, cpus_for(request), dict(_HURRY))


def cpus_for(request: Request) -> list[Any]:
    """Only the count matters, so that a program is the same wherever it runs."""
    return list(request.devices[0].client.devices()[: len(request.devices)])


def _compile(request: Request, devices: list[Any], chosen: dict[str, Any]) -> Any:
    client = devices[0].client
    options = pxla.create_compile_options(
        request.module,
        request.is_tupled,
        request.open_inputs,
        request.open_outputs,
        client,
        numpy.array(devices, object),
        chosen,
    )
    return compiler.backend_compile_and_load(
        client, request.module, xla.DeviceList(tuple(devices)), options, list(request.callbacks)
    )


@functools.cache
def _tpus() -> dict[tuple[int, ...], Any]:
    os.environ.update(_WITHOUT_A_TPU)
    settings: dict[str, Any] = {"chip_config_name": "megacore"} if journal.role.chip == "v4" else {}
    if journal.role.cores == 1:
        settings["chips_per_host_bounds"] = (1, 1, 1)
    devices = bridge.make_pjrt_tpu_topology(topology(), **settings)._make_compile_only_devices()
    return {tuple(device.coords): device for device in devices}
