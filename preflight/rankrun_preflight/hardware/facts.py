"""What the readers find out about a host's devices."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# The variables, other than masks, that change what a job asks of its devices.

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


Kind = Literal["cpu", "nvidia", "amd", "tpu", "neuron"]
NOUNS: dict[Kind, str] = {
    "cpu": "accelerator",
    "nvidia": "GPU",
    "amd": "GPU",
    "tpu": "TPU chip",
    "neuron": "NeuronCore",
}
MASKS: dict[Kind, str] = {
    "nvidia": "CUDA_VISIBLE_DEVICES",
    "amd": "HIP_VISIBLE_DEVICES",
    "tpu": "TPU_VISIBLE_CHIPS",
    "neuron": "NEURON_RT_VISIBLE_CORES",
}


@dataclass(frozen=True)
class Holder:
    """`user` and `command` are empty for a process that we cannot see. `command` is already redacted."""

    pid: int
    user: str = ""
    command: str = ""

    def __str__(self) -> str:
        who = f"pid {self.pid}" if self.pid > 0 else "a process"
        if self.user:
            who += f" of {self.user}"
        return f"{who}: {self.command}" if self.command else f"{who} (not visible from here)"


@dataclass(frozen=True)
class Accelerator:
    """A GPU, a TPU chip or a logical NeuronCore. `index` is its number on the host, before any mask."""

    index: int
    name: str = ""
    total_bytes: int | None = None
    free_bytes: int | None = None
    holders: tuple[Holder, ...] = ()
    exclusive: bool = False  # it takes one process at a time
    fault: Literal["", "lost", "prohibited"] = ""


@dataclass(frozen=True)
class Problem:
    """A fault that is not one unit's. If it is not `certain`, the ranks may never meet it."""

    code: Literal["device-mask-invalid", "driver-mismatch", "tpu-lock-held", "tpu-lock-stale"]
    message: str
    certain: bool = False
    sound_entries: int = 0  # of a mask: how many come before the fault


@dataclass(frozen=True)
class Inventory:
    """`count` is in units that one process can own: GPUs, TPU chips or logical NeuronCores, after masks.

    It is 0 on a CPU host and where it cannot be read. `family` is a name such as "v6e" or "trn1".
    """

    kind: Kind = "cpu"
    family: str = ""
    count: int = 0
    logical_core_size: int = 1
    units: tuple[Accelerator, ...] = ()  # in the order that ranks take them
    problems: tuple[Problem, ...] = ()
    instance_type: str = ""
    unread: str = ""  # why the devices could not be read
    masked: bool = False
    mask_name: str = ""  # where its kind has several masks, the one that is set
    exact: bool = True  # false if the ranks might find other units than these
    order_known: bool = True  # false if rank n might get another of the units than the nth
    cores_per_device: int = 1  # Neuron names a device's holders, but not which of its cores they hold
    settings: Settings = field(default_factory=Settings)

    @property
    def has_gpus(self) -> bool:
        return self.kind in ("nvidia", "amd")

    @property
    def mask(self) -> str:
        """The variable that chooses among the units."""
        return self.mask_name or MASKS.get(self.kind, MASKS["nvidia"])

    def describe(self) -> str:
        if not self.count:
            return f"no {'readable' if self.unread else 'usable'} {NOUNS[self.kind]}"
        if self.kind == "tpu":
            return f"{self.count} x TPU {self.family}".strip()
        if self.kind == "neuron":
            return f"{self.count} x {self.family} NeuronCore".replace("  ", " ")
        names = Counter(unit.name for unit in self.units if unit.name) or {self.family or "GPU": self.count}
        return ", ".join(f"{count} x {name}" for name, count in names.items())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def byte_size(count: int) -> str:
    if count >= 1 << 30:
        return f"{count / (1 << 30):.1f} GiB"
    return f"{count >> 20} MiB" if count >= 1 << 20 else f"{count >> 10} KiB"


# The variables that choose a process's GPUs, for either maker.

CUDA_MASK, HIP_MASK, ROCR_MASK = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
# The ways to say "no more GPUs" on purpose.
END_OF_MASK = re.compile(r"\s*(|-\d+|none|void|cpu|nodevfiles|\"\"|'')\s*", re.IGNORECASE)


def amd_masks(environ: Mapping[str, str]) -> list[str]:
    """Those that are set, in the order in which ROCm applies them. HIP takes CUDA's in place of its own."""
    return [name for name in (ROCR_MASK, HIP_MASK if HIP_MASK in environ else CUDA_MASK) if name in environ]


def granted_gpus(environ: Mapping[str, str]) -> int:
    """How many GPUs the masks name, for where the cards cannot be counted. It is 0 without a mask."""
    entries = (environ[name].split(",") for name in amd_masks(environ))
    return min((sum(not END_OF_MASK.fullmatch(entry) for entry in each) for each in entries), default=0)
