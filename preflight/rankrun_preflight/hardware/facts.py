"""The types that describe a host's accelerators, and the environment variables that affect them.

A mask is a variable such as CUDA_VISIBLE_DEVICES, which chooses the devices that a process sees.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

_JAX_ACCELERATORS = {"cuda", "gpu", "rocm", "tpu", "neuron"}
_CORE_SIZE_FLAG = re.compile(r"(?<!\S)(?:--logical-nc-config|--?lnc)(?:=|\s+)['\"]?([12])['\"]?(?!\S)")


@dataclass(frozen=True)
class DeviceSettings:
    """The environment variables, other than masks, that change what a job asks of its devices."""

    # JAX and torch-xla fall back to the CPU unless a variable names an accelerator. These hold that
    # assignment, such as "JAX_PLATFORMS=tpu".
    jax_insists: str = ""
    xla_insists: str = ""
    nccl_shares_gpus: bool = False
    rdma_off: bool = False
    logical_core_size: int | None = None
    any_free_cores: int = 0  # a process takes this many NeuronCores, whichever are free


def read_device_settings(environ: Mapping[str, str]) -> DeviceSettings:
    platforms, device = environ.get("JAX_PLATFORMS", ""), environ.get("PJRT_DEVICE", "")
    # With a target named, Neuron compiles on a host that has no device.
    needs_neuron = device == "NEURON" and not environ.get("NEURON_PLATFORM_TARGET_OVERRIDE")
    cores = re.fullmatch(r"[0-9]{1,4}", environ.get("NEURON_RT_NUM_CORES", ""))
    return DeviceSettings(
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
DEVICE_NOUNS: dict[Kind, str] = {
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
    """A process that has a device open.

    `user` and `command` are empty if the process is not visible to us. `command` is already redacted.
    """

    pid: int
    user: str = ""
    command: str = ""

    def __str__(self) -> str:
        who = f"pid {self.pid}" if self.pid > 0 else "a process"
        if self.user:
            who += f" of {self.user}"
        return f"{who}: {self.command}" if self.command else f"{who} (not visible from here)"


@dataclass(frozen=True)
class GpuHealth:
    """The faults that a GPU reports. What it does not report looks healthy."""

    ecc_errors: int = 0  # the uncorrectable ones since the driver was loaded
    repair_pending: bool = False  # a row remapping or a page retirement waits for a reset
    remap_failed: bool = False
    slowdowns: tuple[str, ...] = ()  # why the hardware is cutting the clocks


@dataclass(frozen=True)
class Port:
    """A port of an InfiniBand or RoCE adapter. NCCL_IB_HCA decides whether it `is_allowed` and `is_named`."""

    name: str  # such as "mlx5_0:1"
    state: str
    physical_state: str
    is_infiniband: bool
    is_allowed: bool
    is_named: bool  # in full, and not only by a prefix
    was_used: bool  # it is inactive, but has received data

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"


@dataclass(frozen=True)
class Accelerator:
    """A GPU, a TPU chip or a logical NeuronCore. `index` is its number on the host, before any mask."""

    index: int
    name: str = ""
    total_bytes: int | None = None
    free_bytes: int | None = None
    holders: tuple[Holder, ...] = ()
    exclusive: bool = False  # only one process at a time can use it
    fault: Literal["", "lost", "prohibited"] = ""
    health: GpuHealth = GpuHealth()


@dataclass(frozen=True)
class Problem:
    """A fault that is not of a single device. Unless it is `certain`, it may not affect the ranks."""

    code: Literal["device-mask-invalid", "driver-mismatch", "tpu-lock-held", "tpu-lock-stale"]
    message: str
    certain: bool = False
    sound_entries: int = 0  # for a mask, the valid entries before the invalid one


@dataclass(frozen=True)
class Inventory:
    """A host's accelerators, as a job with a given environment would see them.

    A unit is what one process can own: a GPU, a TPU chip or a logical NeuronCore. `count` is the number of
    units after masks. It is 0 on a CPU host and if they cannot be read. `family` is a name such as "v6e".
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
    mask_name: str = ""  # the mask that is set, for a kind that has several
    exact: bool = True  # false if the ranks might see other units than these
    order_known: bool = True  # false if rank n might not get the nth unit
    cores_per_device: int = 1  # Neuron reports who holds a device, but not which of its NeuronCores
    settings: DeviceSettings = field(default_factory=DeviceSettings)
    ports: tuple[Port, ...] = ()

    @property
    def has_gpus(self) -> bool:
        return self.kind in ("nvidia", "amd")

    @property
    def mask(self) -> str:
        """The environment variable that chooses among the units."""
        return self.mask_name or MASKS.get(self.kind, MASKS["nvidia"])

    def describe(self) -> str:
        if not self.count:
            return f"no {'readable' if self.unread else 'usable'} {DEVICE_NOUNS[self.kind]}"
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


# The environment variables that choose a process's NVIDIA or AMD GPUs.

CUDA_MASK, HIP_MASK, ROCR_MASK = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
# The entries that end a mask on purpose.
END_OF_MASK = re.compile(r"\s*(|-\d+|none|void|cpu|nodevfiles|\"\"|'')\s*", re.IGNORECASE)


def amd_masks(environ: Mapping[str, str]) -> list[str]:
    """The masks that are set, in the order that ROCm applies them. HIP falls back on CUDA's mask."""
    return [name for name in (ROCR_MASK, HIP_MASK if HIP_MASK in environ else CUDA_MASK) if name in environ]


def granted_gpus(environ: Mapping[str, str]) -> int:
    """How many GPUs the masks name, for when the GPUs cannot be counted. It is 0 without a mask."""
    entries = (environ[name].split(",") for name in amd_masks(environ))
    return min((sum(not END_OF_MASK.fullmatch(entry) for entry in each) for each in entries), default=0)
