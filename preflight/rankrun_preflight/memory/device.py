"""The memory of one device, looked up by name or read from this host.

A device is what one rank computes on: a GPU, a TPU chip, a logical NeuronCore, or a share of the host's RAM.
The hardware readers are slow to import and a lookup by name needs none, so functions import them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rankrun_preflight.hardware import (
    CHIP_ALIASES,
    CHIPS,
    INSTANCES,
    NEURON,
    ROCM,
    DeviceKind,
    Runtime,
    runtime_of,
)
from rankrun_preflight.spelling import did_you_mean

if TYPE_CHECKING:
    from rankrun_preflight.hardware import Gpu, Inventory

GIB = 1 << 30
# On these TPUs each half of a chip is a device.
_TWO_CORE_CHIPS = ("v2", "v3", "v7x")


@dataclass(frozen=True)
class Device:
    """One device's memory. The field names are JSON keys, and in them a "core" is a device of any kind.

    A job that may exceed `usable_bytes` gets a warning. It is refused only if it must exceed `most_bytes`.
    """

    name: str
    kind: DeviceKind
    usable_bytes: int
    most_bytes: int
    runtime_bytes: int = 0  # what the runtime typically takes before any tensor is allocated
    group_bytes: int = 0  # typical buffers for each process group that a rank belongs to
    cores_per_host: int = 0  # 0 if not known
    cores: int = 0  # the devices in a named slice or machine type; 0 for a bare chip name

    @property
    def noun(self) -> str:
        """What messages call one such device."""
        if self.kind == "tpu" and self.name in _TWO_CORE_CHIPS:
            return "device"
        return {"gpu": "GPU", "tpu": "chip", "neuron": "NeuronCore", "cpu": "rank"}[self.kind]

    @property
    def memory_noun(self) -> str:
        return "RAM" if self.kind == "cpu" else "HBM"


def _make_device(runtime: Runtime, name: str, usable_bytes: int, most_bytes: int, per_host: int) -> Device:
    overheads = int(runtime.fixed * GIB), int(runtime.group * GIB)
    return Device(name, runtime.kind, usable_bytes, most_bytes, *overheads, per_host)


def _host_share(ranks: int, root: Path = Path("/")) -> Device:
    """One rank's share of the host's memory. Swap can prevent a refusal, but not a warning."""
    ram = _ram_bytes(root)
    name = "cpu" if ranks == 1 else f"cpu (shared by {ranks} ranks)"
    return Device(name, "cpu", ram // ranks, (ram + _swap_bytes(root)) // ranks)


def _ram_bytes(root: Path) -> int:
    """Physical memory, or the tightest limit of our cgroup and its ancestors."""
    import psutil

    from rankrun_preflight.hardware import control_groups, number_in

    limits = [
        limit
        for group in control_groups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (limit := number_in(group / name)) is not None
    ]
    return min([psutil.virtual_memory().total, *limits])


def _swap_bytes(root: Path) -> int:
    from rankrun_preflight.hardware import text_of

    # psutil.swap_memory() prints a warning in sandboxes that have no /proc/vmstat.
    for line in text_of(root / "proc/meminfo").splitlines():
        if line.startswith("SwapTotal:"):
            return int(line.split()[1]) * 1024
    return 0


# Lookup by name, as drivers, clouds and people spell it.

_SIZED_KINDS: dict[str, DeviceKind] = {"gpu": "gpu", "tpu": "tpu", "neuron": "neuron"}
# These patterns are compiled only when a name needs them.
_MAKER = r"^(?:(?:nvidia|tesla|geforce|amd|instinct|radeon|aws|tpu)-?|ml\.)+"
# A board type, an edition or an instance size. None of them changes the memory of one device.
_PACKAGING = r"-(?:sxm\d?(?:-ac)?|pcie|hbm\de?|oam|vf|generation)\b|-blackwell.*|\.\d*xlarge$"
_SLICE = r"(v\d[a-z]*|7x)-(\d+)"
_CARD_SIZE = r"(?<=00)-?(\d\d)(?:g|gb|gib)?$"
# The number in these slices' names counts TensorCores, and a chip's two TensorCores are one device.
_JOINED_CORES = ("v4", "v5p")


class UnknownDeviceError(ValueError):
    """The name is not that of a known device. The message suggests the nearest one."""


def device_named(name: str, ranks_on_host: int = 1) -> Device:
    """The device of a chip name, a TPU slice, a cloud machine type, or a kind and size such as gpu:48."""
    if ":" in name:
        return _sized(name)
    spelling = re.sub(r"[\s_]+", "-", name.strip().lower())
    if instance := INSTANCES.get(spelling.removeprefix("ml.").removeprefix("standard-")):
        return _machine(*instance)
    key = re.sub(_PACKAGING, "", re.sub(_MAKER, "", spelling))
    tpu_slice = re.fullmatch(_SLICE, key)
    key = tpu_slice[1] if tpu_slice else re.sub(_CARD_SIZE, r"-\1gb", key).replace("rtx-", "rtx")
    key = CHIP_ALIASES.get(key, key)
    if key == "cpu":
        return _host_share(ranks_on_host)
    if key not in CHIPS:
        raise _unknown(name, key, spelling)
    if tpu_slice and not int(tpu_slice[2]):
        raise UnknownDeviceError(f"{name} has no chips")
    if tpu_slice:
        return _slice(key, int(tpu_slice[2]))
    if CHIPS[key].runtime.kind == "neuron" and spelling.endswith("xlarge"):
        from rankrun_preflight.hardware import NEURON_FAMILIES, neuron_cores_of

        return _machine(key, neuron_cores_of(spelling, NEURON_FAMILIES[key].default_core_size) or 0)
    return _machine(key, 0)


def _machine(key: str, devices: int) -> Device:
    runtime, usable, most, per_host = CHIPS[key]
    device = _make_device(runtime, key, int(usable * GIB), int(most * GIB), devices or per_host)
    return replace(device, cores=devices)


def _slice(key: str, size: int) -> Device:
    devices = max(size // 2, 1) if key in _JOINED_CORES else size
    # A v5e or v6e host has eight chips only if it is the whole slice.
    per_host = 4 if key in ("v5e", "v6e") and devices > 8 else CHIPS[key].per_host
    return replace(_machine(key, min(devices, per_host)), cores=devices)


def _sized(name: str) -> Device:
    match = re.fullmatch(r"([a-z]+):([0-9]{1,5}(?:\.[0-9]+)?)(?:g|gb|gib)?", "".join(name.lower().split()))
    if not match or match[1] not in _SIZED_KINDS or not int(float(match[2]) * GIB):
        raise UnknownDeviceError(
            f"unknown device {name!r}. Give a kind and one device's GiB, such as gpu:48, tpu:32 or neuron:16"
        )
    kind, gib = _SIZED_KINDS[match[1]], float(match[2])
    return _make_device(runtime_of(kind, gib), f"{kind}:{gib:g}", int(gib * GIB), int(gib * GIB), 0)


def _unknown(name: str, key: str, spelling: str) -> UnknownDeviceError:
    names = ["cpu", *CHIPS]
    hint = did_you_mean(key, names) or did_you_mean(spelling, INSTANCES) or "."
    return UnknownDeviceError(
        f"unknown device {name!r}{hint} The known ones are {', '.join(names)}. "
        "A machine type such as p5.48xlarge also works, as does a size in GiB such as gpu:48"
    )


# The device that a rank would get on this host, with the memory that is free on it.

# A smaller GPU is more likely to drive a display, on a host whose jobs use the CPU.
_SMALLEST_AMD_CARD = 15 * GIB


def detect_device(
    environ: Mapping[str, str], ranks_on_host: int, root: Path = Path("/"), *, forces_cpu: bool = False
) -> Device | None:
    """This host's device. None if it has an accelerator that cannot be read, since RAM would mislead.

    `forces_cpu` says that a variable such as JAX_PLATFORMS=cpu is set. That rules out a TPU or a NeuronCore,
    but not a GPU, which plain torch would still use.
    """
    from rankrun_preflight.hardware import nvidia, take_inventory

    inventory = take_inventory(environ, root)
    if inventory.kind == "nvidia" and not nvidia.all_hidden(environ):
        gpus = nvidia.visible_gpus(environ)
        measured = gpus and all(gpu.total_bytes for gpu in gpus)
        return _nvidia_share(gpus, environ, ranks_on_host) if measured else None
    if inventory.kind == "amd":
        return _amd_share(environ, ranks_on_host, root)
    if inventory.kind in ("tpu", "neuron") and not forces_cpu:
        return _tpu_device(inventory) if inventory.kind == "tpu" else _neuron_core(inventory)
    if inventory.unread and inventory.kind == "cpu":
        return None
    return _host_share(ranks_on_host, root)


def _tpu_device(inventory: "Inventory") -> Device | None:
    if inventory.family not in CHIPS:
        return None
    device = device_named(inventory.family)
    # One rank may drive both halves of such a chip.
    per_chip = 2 if device.name in _TWO_CORE_CHIPS else 1
    return replace(device, most_bytes=per_chip * device.most_bytes, cores_per_host=per_chip * inventory.count)


def _neuron_core(inventory: "Inventory") -> Device | None:
    from rankrun_preflight.hardware import NEURON_FAMILIES

    total = min((unit.total_bytes or 0 for unit in inventory.units), default=0)
    # How NeuronCores divide a device's HBM is known only for a known family, or with two on a device.
    if not total or not (inventory.family or inventory.cores_per_device == 2):
        return None
    # Two NeuronCores of logical size 1 share one HBM bank, and either may take nearly all of it.
    sharing = NEURON_FAMILIES[inventory.family].default_core_size if inventory.family else 1
    most = total * sharing // inventory.logical_core_size
    runtime = NEURON._replace(fixed=NEURON.fixed * inventory.logical_core_size)
    return _make_device(runtime, inventory.family or "a NeuronCore", total, max(total, most), inventory.count)


def _nvidia_share(gpus: list["Gpu"], environ: Mapping[str, str], ranks: int) -> Device:
    from rankrun_preflight.hardware import nvidia

    def room(cards: list["Gpu"]) -> int:
        # A script may skip a busy MIG instance for another one, which is not listed here.
        sizes = [card.total_bytes if card.uuid.startswith("MIG-") else card.free_bytes for card in cards]
        return _tightest_needed(sizes, min(ranks, len(gpus)))

    # In CUDA's default order an index could mean any GPU, which matters unless all are alike.
    possible = gpus if nvidia.in_bus_order(environ) else nvidia.visible_gpus({})
    alike = len({(card.name, card.total_bytes) for card in possible}) == 1
    most = room(gpus) if alike else max(room(gpus), room(possible))
    tightest = min(gpus, key=lambda gpu: gpu.free_bytes)
    usable = tightest.free_bytes // _ranks_per_gpu(ranks, len(gpus))
    return _make_device(_cuda_runtime(tightest), tightest.name, usable, most, len(gpus))


def _cuda_runtime(gpu: "Gpu") -> Runtime:
    try:
        return CHIPS[device_named(gpu.name).name].runtime
    except (ValueError, KeyError):
        return runtime_of("gpu", gpu.total_bytes / GIB)


def _amd_share(environ: Mapping[str, str], ranks: int, root: Path) -> Device | None:
    from rankrun_preflight.hardware import amd

    cards = amd.read_cards(root)
    visible, _ = amd.apply_masks(cards, environ)
    # The ranks might use the very GPU that cannot be judged.
    if not visible or any(card.total_bytes < _SMALLEST_AMD_CARD for card in cards):
        return None
    tightest = min(visible, key=lambda card: card.free_bytes)
    usable = tightest.free_bytes // _ranks_per_gpu(ranks, len(visible))
    # The driver can evict other processes' buffers to the host, so memory in use causes only a warning. A
    # refusal also does not depend on our reading of the *_VISIBLE_DEVICES variables.
    most = _tightest_needed([card.total_bytes for card in cards], min(ranks, len(visible)))
    return _make_device(ROCM, tightest.name, usable, most, len(visible))


def _tightest_needed(sizes: list[int], cards_needed: int) -> int:
    """The smallest size that a rank must live with, if the ranks take the largest GPUs."""
    return min(sorted(sizes, reverse=True)[:cards_needed], default=0)


def _ranks_per_gpu(ranks: int, cards: int) -> int:
    return -(-ranks // cards)
