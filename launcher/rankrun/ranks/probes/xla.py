"""The probe for torch-xla, on TPU and Neuron.

torch-xla reads its rank's environment variables on import, so each fork imports it for itself.
"""

import atexit
import os
from collections.abc import Collection
from typing import Any

import torch

from rankrun.inrank.compat.xla import import_pjrt, run_in_place
from rankrun.ranks.probes import CannotProbeError, ProbeResult, Progress
from rankrun.ranks.probes.torch import check_usable, serve_store
from rankrun_preflight.guard import Guard

__all__ = ["check_usable", "probe", "release", "serve_store"]

_ELEMENTS = 1 << 18


def probe(traits: Collection[str], progress: Progress) -> ProbeResult:
    progress("starting", "XLA")
    with Guard("the import of torch_xla") as guard:
        import torch_xla.runtime as xr

        pjrt = import_pjrt()
    if guard.error:
        raise CannotProbeError(f"cannot import torch_xla: {guard.error}")
    progress("connecting", "XLA")
    alone_on_tpu = xr.device_type() == "TPU" and os.environ["LOCAL_WORLD_SIZE"] == "1"
    try:
        if "xla-spmd" in traits or alone_on_tpu or xr.is_spmd():
            return _sum_shards(xr, progress)
        results: list[ProbeResult] = list(run_in_place(pjrt, lambda _: _sum_replicas(xr, progress)).values())
    except ModuleNotFoundError as error:
        if error.name == "libneuronxla":  # the device's plug-in, without which the job fails too
            raise RuntimeError(f"{error}; install it from AWS's Neuron index") from error
        raise
    return next((result for result in results if not result.is_correct), results[0])


def release() -> None:
    atexit._run_exitfuncs()  # torch-xla waits for its devices there


def _sum_replicas(xr: Any, progress: Progress) -> ProbeResult:
    import torch_xla.core.xla_model as xm

    replicas = xr.world_size()
    if xr.device_type() == "CPU" and xr.addressable_device_count() > 1:  # a sum would hang, or crash
        if os.environ["WORLD_SIZE"] == "1":
            raise CannotProbeError("torch-xla cannot sum across CPU devices")
        return ProbeResult(True, xr.process_count(), on_cpu=True)
    progress("collective", "XLA")
    total = xm.all_reduce(xm.REDUCE_SUM, _pattern(_ELEMENTS).to("xla")).cpu()
    is_correct = torch.equal(total, _pattern(_ELEMENTS) * replicas)
    return ProbeResult(
        is_correct, max(1, replicas // xr.addressable_device_count()), xr.device_type() == "CPU"
    )


def _sum_shards(xr: Any, progress: Progress) -> ProbeResult:
    """The probe for a process that drives all of its host's devices, in SPMD mode."""
    import torch_xla.distributed.spmd as xs

    xr.use_spmd()
    devices = xr.global_runtime_device_count()
    progress("collective", "XLA")
    rows = _pattern(_ELEMENTS).repeat(devices, 1).to("xla")
    xs.mark_sharding(rows, xs.Mesh(list(range(devices)), (devices, 1)), (0, 1))
    is_correct = torch.equal(rows.sum(0).cpu(), _pattern(_ELEMENTS) * devices)
    return ProbeResult(is_correct, xr.process_count(), xr.device_type() == "CPU")


def _pattern(length: int) -> Any:
    """Zeros and ones in float32, whose sums are exact."""
    return (torch.arange(length) % 2).float()
