"""The memory of one core: by its name, or from this host."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rankrun_preflight.hardware import amd, nvidia
from rankrun_preflight.hardware.inventory import Inventory, take_inventory
from rankrun_preflight.hardware.kernel import control_groups, number_in, text_of
from rankrun_preflight.hardware.neuron_specs import FAMILIES
from rankrun_preflight.hardware.specs import (
    ALIASES,
    CHIPS,
    INSTANCES,
    NEURON,
    ROCM,
    Kind,
    Runtime,
    runtime_of,
)
from rankrun_preflight.spelling import did_you_mean

# What one core offers a job.

GIB = 1 << 30


@dataclass(frozen=True)
class Device:
    """A job is warned against `usable_bytes`, and refused only against `most_bytes`."""

    name: str
    kind: Kind
    usable_bytes: int
    most_bytes: int
    runtime_bytes: int = 0  # what the runtime typically takes on a core before any tensor
    group_bytes: int = 0  # typical buffers for each collective group that a rank belongs to
    cores_per_host: int = 0  # 0 if not known
    cores: int = 0  # how many such devices the name itself stands for; 0 for a bare chip name

    @property
    def noun(self) -> str:
        return "GPU" if self.kind == "gpu" else "core"


def device_under(runtime: Runtime, name: str, usable_bytes: int, most_bytes: int, per_host: int) -> Device:
    overheads = int(runtime.fixed * GIB), int(runtime.group * GIB)
    return Device(name, runtime.kind, usable_bytes, most_bytes, *overheads, per_host)


# A rank's share of the host's memory.


def host_share(ranks: int, root: Path = Path("/")) -> Device:
    ram = _ram_bytes(root)
    name = "cpu" if ranks == 1 else f"cpu (shared by {ranks} ranks)"
    return Device(name, "cpu", ram // ranks, (ram + _swap_bytes(root)) // ranks)


def _ram_bytes(root: Path) -> int:
    """Physical memory, or the tightest limit of our control group and its ancestors."""
    import psutil

    limits = [
        limit
        for group in control_groups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (limit := number_in(group / name)) is not None
    ]
    return min([psutil.virtual_memory().total, *limits])


def _swap_bytes(root: Path) -> int:
    # psutil.swap_memory() prints a warning in sandboxes that have no /proc/vmstat.
    for line in text_of(root / "proc/meminfo").splitlines():
        if line.startswith("SwapTotal:"):
            return int(line.split()[1]) * 1024
    return 0


# A core by its name, in the spellings of drivers, clouds and people.

_SIZED_KINDS: dict[str, Kind] = {"gpu": "gpu", "tpu": "tpu", "neuron": "neuron"}
# These stay uncompiled until a name needs them.
_MAKER = r"^(?:(?:nvidia|tesla|geforce|amd|instinct|radeon|aws|tpu)-?|ml\.)+"
# A board type, an edition or an instance size: none changes what one core has.
_PACKAGING = r"-(?:sxm\d?(?:-ac)?|pcie|hbm\de?|oam|vf|generation)\b|-blackwell.*|\.\d*xlarge$"
_SLICE = r"(v\d[a-z]*|7x)-(\d+)"
_CARD_SIZE = r"(?<=00)-?(\d\d)(?:g|gb|gib)?$"
# Slices of these are named after their cores, and the two cores of a chip make one device.
_JOINED_CORES = ("v4", "v5p")


class UnknownDeviceError(ValueError):
    """The message offers the nearest name."""


def device_named(name: str, ranks_on_host: int = 1) -> Device:
    """From a chip, a TPU slice, a cloud machine type, or a kind and a size in GiB such as gpu:48."""
    if ":" in name:
        return _sized(name)
    spelling = re.sub(r"[\s_]+", "-", name.strip().lower())
    if instance := INSTANCES.get(spelling.removeprefix("ml.").removeprefix("standard-")):
        return _machine(*instance)
    key = re.sub(_PACKAGING, "", re.sub(_MAKER, "", spelling))
    tpu_slice = re.fullmatch(_SLICE, key)
    key = tpu_slice[1] if tpu_slice else re.sub(_CARD_SIZE, r"-\1gb", key).replace("rtx-", "rtx")
    key = ALIASES.get(key, key)
    if key == "cpu":
        return host_share(ranks_on_host)
    if key not in CHIPS:
        raise _unknown(name, key, spelling)
    if tpu_slice and not int(tpu_slice[2]):
        raise UnknownDeviceError(f"{name} has no chips")
    if tpu_slice:
        return _slice(key, int(tpu_slice[2]))
    if CHIPS[key].runtime.kind == "neuron" and spelling.endswith("xlarge"):
        from rankrun_preflight.hardware.neuron_specs import FAMILIES, cores_of

        return _machine(key, cores_of(spelling, FAMILIES[key].default_core_size) or 0)
    return _machine(key, 0)


def _machine(key: str, cores: int) -> Device:
    runtime, usable, most, per_host = CHIPS[key]
    device = device_under(runtime, key, int(usable * GIB), int(most * GIB), cores or per_host)
    return replace(device, cores=cores)


def _slice(key: str, size: int) -> Device:
    cores = max(size // 2, 1) if key in _JOINED_CORES else size
    # A v5e or v6e host has eight chips only if it is the whole slice.
    per_host = 4 if key in ("v5e", "v6e") and cores > 8 else CHIPS[key].per_host
    return replace(_machine(key, min(cores, per_host)), cores=cores)


def _sized(name: str) -> Device:
    match = re.fullmatch(r"([a-z]+):([0-9]{1,5}(?:\.[0-9]+)?)(?:g|gb|gib)?", "".join(name.lower().split()))
    if not match or match[1] not in _SIZED_KINDS or not int(float(match[2]) * GIB):
        raise UnknownDeviceError(
            f"unknown device {name!r}. Give a kind and its GiB for one core, as gpu:48, tpu:32 or neuron:16"
        )
    kind, gib = _SIZED_KINDS[match[1]], float(match[2])
    return device_under(runtime_of(kind, gib), f"{kind}:{gib:g}", int(gib * GIB), int(gib * GIB), 0)


def _unknown(name: str, key: str, spelling: str) -> UnknownDeviceError:
    names = ["cpu", *CHIPS]
    hint = did_you_mean(key, names) or did_you_mean(spelling, INSTANCES) or "."
    return UnknownDeviceError(
        f"unknown device {name!r}{hint} The known ones are {', '.join(names)}. "
        "A machine type such as p5.48xlarge also works, as does a size in GiB such as gpu:48"
    )


# The memory that a rank would find on this host, as it is now.

_TWO_CORE_CHIPS = ("v2", "v3", "v7x")
# A smaller card is likelier to be there for a display, on a host whose jobs use the CPU.
_SMALLEST_AMD_CARD = 15 * GIB


def read_device(environ: Mapping[str, str], ranks: int, root: Path) -> Device | None:
    inventory = take_inventory(environ, root)
    if inventory.kind == "nvidia" and not nvidia.all_hidden(environ):
        gpus = nvidia.visible_gpus(environ)
        measured = gpus and all(gpu.total_bytes for gpu in gpus)
        return _nvidia_share(gpus, environ, ranks) if measured else None
    if inventory.kind == "amd":
        return _amd_share(environ, ranks, root)
    if inventory.kind in ("tpu", "neuron") and not _told_to_use_cpu(environ):
        return _tpu_core(inventory) if inventory.kind == "tpu" else _neuron_core(inventory)
    return None if inventory.unread and inventory.kind == "cpu" else host_share(ranks, root)


def _told_to_use_cpu(environ: Mapping[str, str]) -> bool:
    return environ.get("JAX_PLATFORMS") == "cpu" or environ.get("PJRT_DEVICE") == "CPU"


def _tpu_core(inventory: Inventory) -> Device | None:
    if inventory.family not in CHIPS:
        return None
    core = device_named(inventory.family)
    # One rank may drive both cores of such a chip.
    cores = 2 if core.name in _TWO_CORE_CHIPS else 1
    return replace(core, most_bytes=cores * core.most_bytes, cores_per_host=cores * inventory.count)


def _neuron_core(inventory: Inventory) -> Device | None:
    total = min((unit.total_bytes or 0 for unit in inventory.units), default=0)
    # Only two cores to a device, or a known family, say how the cores divide the device's memory.
    if not total or not (inventory.family or inventory.cores_per_device == 2):
        return None
    # Two cores of size 1 share one bank, and either may take nearly all of it.
    sharing = FAMILIES[inventory.family].default_core_size if inventory.family else 1
    most = total * sharing // inventory.logical_core_size
    runtime = NEURON._replace(fixed=NEURON.fixed * inventory.logical_core_size)
    return device_under(runtime, inventory.family or "a NeuronCore", total, max(total, most), inventory.count)


def _nvidia_share(gpus: list[nvidia.Gpu], environ: Mapping[str, str], ranks: int) -> Device:
    def room(cards: list[nvidia.Gpu]) -> int:
        # A script may pass over a busy MIG instance for another, which we do not list.
        sizes = [card.total_bytes if card.uuid.startswith("MIG-") else card.free_bytes for card in cards]
        return _tightest_needed(sizes, min(ranks, len(gpus)))

    # In CUDA's default order an index could mean any card, unless they are all alike.
    possible = gpus if nvidia.in_bus_order(environ) else nvidia.visible_gpus({})
    alike = len({(card.name, card.total_bytes) for card in possible}) == 1
    most = room(gpus) if alike else max(room(gpus), room(possible))
    tightest = min(gpus, key=lambda gpu: gpu.free_bytes)
    usable = tightest.free_bytes // _ranks_on_a_card(ranks, len(gpus))
    return device_under(_cuda_runtime(tightest), tightest.name, usable, most, len(gpus))


def _cuda_runtime(gpu: nvidia.Gpu) -> Runtime:
    try:
        return CHIPS[device_named(gpu.name).name].runtime
    except (ValueError, KeyError):
        return runtime_of("gpu", gpu.total_bytes / GIB)


def _amd_share(environ: Mapping[str, str], ranks: int, root: Path) -> Device | None:
    cards = amd.read_cards(root)
    visible, _ = amd.apply_masks(cards, environ)
    # The ranks might use the one card that cannot be judged.
    if not visible or any(card.total_bytes < _SMALLEST_AMD_CARD for card in cards):
        return None
    tightest = min(visible, key=lambda card: card.free_bytes)
    usable = tightest.free_bytes // _ranks_on_a_card(ranks, len(visible))
    # The driver can move others' buffers to the host to make room, so memory in use only warns.
    # Nor does a refusal rest on our reading of the masks.
    most = _tightest_needed([card.total_bytes for card in cards], min(ranks, len(visible)))
    return device_under(ROCM, tightest.name, usable, most, len(visible))


def _tightest_needed(sizes: list[int], cards_needed: int) -> int:
    """The ranks may leave the other cards alone."""
    return min(sorted(sizes, reverse=True)[:cards_needed], default=0)


def _ranks_on_a_card(ranks: int, cards: int) -> int:
    return -(-ranks // cards)


__all__ = ["GIB", "Device", "Kind", "UnknownDeviceError", "device_found", "device_named"]


def device_found(environ: Mapping[str, str], ranks_on_host: int, root: Path = Path("/")) -> Device | None:
    """None if the host has an accelerator that we cannot read: its RAM would be the wrong measure."""
    # The readers are slow to import, and an answer by name needs none of them.

    return read_device(environ, ranks_on_host, root)
