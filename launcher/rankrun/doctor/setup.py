"""Decides on which devices the doctor's jobs run. A GPU that anybody else uses is left alone."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankrun.runtimes.setting import NodeContext
from rankrun.runtimes.stale_variables import scrubbed
from rankrun_preflight.guard import DEBUG_VARIABLE
from rankrun_preflight.hardware.facts import NOUNS, Accelerator, Inventory, counted
from rankrun_preflight.hardware.nvidia import MASK
from rankrun_preflight.ranksets import name_ranks

# With three, the rank at fault is a minority.
_CPU_RANKS = 3
# More would make NCCL slower to start, and test nothing new.
_MOST_GPUS = 4
# A user in another container shows only by its memory. The driver and a desktop take less than this.
_IN_USE_BYTES = 2 << 30
_ON_THE_CPU = {MASK: "", "JAX_PLATFORMS": "cpu"}


@dataclass(frozen=True)
class Offer:
    """The devices that the framework is shown, through `variables`. `gpus` is None if only it can count them.

    `others` says why the rest are left out.
    """

    variables: Mapping[str, str]
    gpus: tuple[Accelerator, ...] | None = ()
    others: str = ""


@dataclass(frozen=True)
class Layout:
    """Where the jobs run. `left_out` has rows for what they cannot test there, with the reason."""

    ranks: int = _CPU_RANKS
    variables: Mapping[str, str] = field(default_factory=_ON_THE_CPU.copy)
    where: str = "the CPU"
    backend: str = "gloo"
    shares_a_gpu: bool = False
    left_out: Mapping[str, str] = field(default_factory=dict)

    def with_one_rank(self, reason: str) -> "Layout":
        return replace(self, ranks=1, shares_a_gpu=False, left_out={"several ranks": reason, **self.left_out})


def offer_devices(
    inventory: Inventory, uuids: Sequence[str], runtime: str, environ: Mapping[str, str]
) -> Offer:
    """`uuids` are those of the inventory's GPUs, or none if one is lost, when CUDA may not start at all."""
    if inventory.kind == "cpu":
        # If it finds a GPU all the same, the device check has missed one.
        return Offer(_ON_THE_CPU, others=inventory.unread) if inventory.unread else Offer({})
    if not inventory.has_gpus:
        return Offer(_ON_THE_CPU, others=f"the doctor has no jobs for a {NOUNS[inventory.kind]}")
    if NodeContext(runtime, environ=environ).wants_cpu:
        return Offer(_ON_THE_CPU, others="a variable such as JAX_PLATFORMS keeps the framework on the CPU")
    if inventory.kind == "amd":
        return Offer({}, None)
    if not uuids:
        return Offer(_ON_THE_CPU, others="no GPU is usable; see the device check")
    # The user's own entries cannot name a GPU that the scheduler has not granted.
    entries = environ[MASK].split(",") if MASK in environ else uuids
    idle = {
        entry.strip(): unit for entry, unit in zip(entries, inventory.units, strict=False) if _is_idle(unit)
    }
    # CUDA shows a process only one MIG instance.
    most = 1 if any(uuid.startswith("MIG-") for uuid in uuids) else _MOST_GPUS
    rest = {
        "in use or unavailable": [unit for unit in inventory.units if not _is_idle(unit)],
        f"not needed; {MASK} chooses which are tested": list(idle.values())[most:],
    }
    others = "; ".join(
        f"{_named(units)} {'is' if len(units) == 1 else 'are'} {why}" for why, units in rest.items() if units
    )
    variables = {MASK: ",".join(list(idle)[:most])} if idle else _ON_THE_CPU
    return Offer(variables, tuple(idle.values())[:most], others)


def lay_out(offer: Offer, supports_gpus: bool, seen: int) -> Layout:
    """For a framework that has `seen` so many GPUs of those on offer."""
    if offer.gpus == ():
        missed = "the framework sees GPUs that rankrun cannot read" if seen else offer.others
        return Layout(left_out={"accelerators": missed} if missed else {})
    if not seen:
        reason = (
            "the framework sees no GPU" if supports_gpus else "they need a build of torch or JAX for GPUs"
        )
        return Layout(left_out={"accelerators": reason})
    count, gpus = min(seen, _MOST_GPUS), offer.gpus or ()
    where = _named(gpus[:count]) if gpus else counted(count, "GPU")
    layout = Layout(
        count, offer.variables, where, "nccl", False, {"other GPUs": offer.others} if offer.others else {}
    )
    if count > 1:
        return layout
    if any(unit.exclusive for unit in gpus):
        return layout.with_one_rank("the GPU serves one process at a time")
    return replace(layout, ranks=2, shares_a_gpu=True)


def _named(units: Sequence[Accelerator]) -> str:
    return name_ranks((unit.index for unit in units), "GPU")


def _is_idle(unit: Accelerator) -> bool:
    used = (unit.total_bytes or 0) - (unit.free_bytes or 0)
    return not unit.holders and not unit.fault and used < _IN_USE_BYTES


# The environment of the doctor's launches: the user's own, less whatever would point them elsewhere.

_DROPPED_PREFIXES = (
    # Options, and the place in a cluster's job that rankrun or JAX would take up.
    *("RANKRUN_", "PET_", "SLURM_", "OMPI_", "KUBERNETES_SERVICE_", "JOB_COMPLETION_INDEX"),
    *("JAX_COORDINATOR_", "NCCL_COMM_ID", "NCCL_HOSTID"),
    # Files that would be left behind.
    *("NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE", "JAX_COMPILATION_CACHE_DIR"),
    *("TORCH_NCCL_DEBUG_INFO_", "TORCH_FR_DUMP_"),
    # Another allocator may fill the GPU before it gives up, and may not count its peak.
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("XLA_PYTHON_CLIENT_", "TF_GPU_ALLOCATOR", "TF_FORCE_UNIFIED_MEMORY"),
)
_SET = {
    # Traffic stays on loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "TPU_SKIP_MDS_QUERY": "1",
    # Ranks with different host ids would otherwise look for NVLink between their hosts.
    "NCCL_MNNVL_ENABLE": "0",
    # All NCCL jobs on a host share this service's port.
    "NCCL_RAS_ENABLE": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def isolated(environ: Mapping[str, str], directory: Path) -> dict[str, str]:
    """For launches that run in `directory`, and keep all their files there."""
    kept = {
        name: value
        for name, value in scrubbed(environ).items()
        if name == DEBUG_VARIABLE or not name.startswith(_DROPPED_PREFIXES)
    }
    if search_path := kept.get("PYTHONPATH"):
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    if os.sep in kept.get("PYTHON_EXEC", ""):
        kept["PYTHON_EXEC"] = os.path.abspath(kept["PYTHON_EXEC"])
    own = {
        "RANKRUN_STATE_DIR": str(directory / "state"),
        "RANKRUN_TOKEN": os.urandom(16).hex(),
        "TMPDIR": str(directory),
        "XDG_CACHE_HOME": str(directory / "cache"),
    }
    return kept | _SET | own


# What the doctor can test with each runtime.


@dataclass(frozen=True)
class Framework:
    """`name` begins the names of its jobs' files, and `packages` are looked up in the tested releases.

    `backends` has the probe's name for what carries its collectives on GPUs and on the CPU. `oom_error` is
    a pattern for the error of a failed allocation. `left_out` has the rows that it cannot fill, and why.
    """

    name: str
    packages: tuple[str, ...]
    backends: Mapping[str, str]
    oom_error: str
    left_out: Mapping[str, str] = field(default_factory=dict)


_TORCH = Framework(
    "torch", ("torch",), {"nccl": "NCCL", "gloo": "gloo"}, "OutOfMemoryError|DefaultCPUAllocator"
)
_TORCH_XLA = replace(
    _TORCH,
    packages=("torch", "torch-xla"),
    left_out={"torch-xla": "the doctor has no jobs for it, so plain torch ran on the CPU in its place"},
)
NO_FRAMEWORK = Framework(
    "none",
    (),
    {},
    "MemoryError",
    dict.fromkeys(("probe", "warm start", "planted deadlock", "memory estimate"), "it needs torch or JAX"),
)
FRAMEWORKS = {
    "torch": _TORCH,
    "jax": Framework(
        "jax",
        ("jax",),
        {"nccl": "JAX", "gloo": "JAX"},
        "RESOURCE_EXHAUSTED",
        {"memory estimate": "the step that measures it is written for torch (--runtime torch)"},
    ),
    "xla": _TORCH_XLA,
    "neuron": _TORCH_XLA,
    "none": NO_FRAMEWORK,
}
