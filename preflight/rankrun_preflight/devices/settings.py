"""The variables, other than masks, that change what a job asks of its devices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_JAX_ACCELERATORS = {"cuda", "gpu", "rocm", "tpu", "neuron"}
_CORE_SIZE_FLAG = re.compile(r"(?<!\S)(?:--logical-nc-config|--?lnc)(?:=|\s+)['\"]?([12])['\"]?(?!\S)")


@dataclass(frozen=True)
class Settings:
    # JAX and torch-xla fall back to the CPU unless a variable names an accelerator: "JAX_PLATFORMS=tpu".
    jax_insists: str = ""
    xla_insists: str = ""
    nccl_shares_gpus: bool = False
    rdma_off: bool = False
    logical_core_size: int | None = None
    any_free_cores: int = 0  # a process takes this many NeuronCores, whichever are free


def read_settings(environ: Mapping[str, str]) -> Settings:
    platforms, device = environ.get("JAX_PLATFORMS", ""), environ.get("PJRT_DEVICE", "")
    # With a target named, Neuron compiles on a host that has no device.
    needs_neuron = device == "NEURON" and not environ.get("NEURON_PLATFORM_TARGET_OVERRIDE")
    cores = re.fullmatch(r"[0-9]{1,4}", environ.get("NEURON_RT_NUM_CORES", ""))
    return Settings(
        jax_insists=f"JAX_PLATFORMS={platforms}" if set(platforms.split(",")) <= _JAX_ACCELERATORS else "",
        xla_insists=f"PJRT_DEVICE={device}" if device in ("TPU", "CUDA") or needs_neuron else "",
        nccl_shares_gpus=environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") not in ("", "0"),
        rdma_off=environ.get("NCCL_IB_DISABLE") == "1" or environ.get("NCCL_NET", "").lower() == "socket",
        logical_core_size=_logical_core_size(environ),
        any_free_cores=int(cores[0]) if cores and not environ.get("NEURON_RT_VISIBLE_CORES") else 0,
    )


def _logical_core_size(environ: Mapping[str, str]) -> int | None:
    for name in ("NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE"):
        if environ.get(name, "").strip() in ("1", "2"):
            return int(environ[name])
    flags = _CORE_SIZE_FLAG.findall(environ.get("NEURON_CC_FLAGS", ""))
    return int(flags[-1]) if flags else None
