"""NVIDIA GPUs as NVML reports them. Reading them creates no CUDA context."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"


@dataclass(frozen=True)
class Gpu:
    """A whole card, or one MIG instance of it."""

    name: str
    uuid: str
    total_bytes: int
    free_bytes: int
    pci_bus_id: str  # as sysfs spells it: 0000:3b:00.0
    instances: tuple["Gpu", ...] = ()


def visible_gpus(environ: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that a process with this environment would see, in CUDA's order; none if NVML cannot say."""
    cards = sorted(_read_cards(), key=lambda card: card.pci_bus_id)
    if not in_bus_order(environ):
        # CUDA puts the fastest card first by a rule that it does not publish; size stands in for speed.
        cards.sort(key=lambda card: -card.total_bytes)
    chosen = _apply_mask(cards, environ[MASK]) if MASK in environ else cards
    return [gpu.instances[0] if gpu.instances else gpu for gpu in chosen]


def in_bus_order(environ: Mapping[str, str]) -> bool:
    return environ.get(ORDER) == "PCI_BUS_ID"


def all_hidden(environ: Mapping[str, str]) -> bool:
    """Whether the mask turns CUDA off, whatever cards the host has."""
    return MASK in environ and not re.match(r"\s*(\+?\d|GPU-|MIG-)", environ[MASK])


def _apply_mask(cards: list[Gpu], mask: str) -> list[Gpu]:
    chosen: list[Gpu] = []
    for entry in mask.split(","):
        gpu = _named_by(entry.strip(), cards)
        if gpu is None:
            break
        if gpu in chosen:
            return []
        chosen.append(gpu)
    return chosen


def _named_by(entry: str, cards: list[Gpu]) -> Gpu | None:
    if digits := re.match(r"\+?0*(\d{1,9})", entry):
        index = int(digits[1])
        return cards[index] if index < len(cards) else None
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    matches = [gpu for card in cards for gpu in (card, *card.instances) if gpu.uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _read_cards() -> list[Gpu]:
    try:
        import pynvml
    except ImportError:
        return []
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [_read_card(pynvml, handle) for handle in handles]
    except pynvml.NVMLError:
        return []  # Leaving out one unreadable card would shift the index of every later one.
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _read_card(nvml: Any, handle: object) -> Gpu:
    # NVML pads the PCI domain to eight digits, sysfs to four.
    domain, _, address = _text(nvml.nvmlDeviceGetPciInfo(handle).busId).lower().partition(":")
    bus_id = f"{domain.lstrip('0').zfill(4)}:{address}"
    instances = tuple(_read_gpu(nvml, instance, bus_id) for instance in _mig_handles(nvml, handle))
    return replace(_read_gpu(nvml, handle, bus_id), instances=instances)


def _read_gpu(nvml: Any, handle: object, bus_id: str) -> Gpu:
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    name, uuid = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle)
    return Gpu(_text(name), _text(uuid), memory.total, memory.free, bus_id)


def _mig_handles(nvml: Any, card: object) -> list[object]:
    handles = []
    with suppress(nvml.NVMLError):  # a card without MIG
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(nvml.NVMLError):  # an empty slot
                handles.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
    return handles


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
