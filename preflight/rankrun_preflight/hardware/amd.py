"""The AMD GPUs that a job would see: those in the kernel's files, filtered by ROCm's masks."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rankrun_preflight.hardware.facts import END_OF_MASK, Accelerator, Inventory, Problem, amd_masks, counted
from rankrun_preflight.hardware.kernel import host_holder, nodes_present, number_in, numbered, text_of

_KFD = "sys/class/kfd/kfd"
_MI300A = 0x74A0


class Card(NamedTuple):
    """One AMD GPU. Its memory is 0 if the kernel does not report it, or if its VRAM is not its limit."""

    number: int
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int
    pids: tuple[int, ...]


def read_amd(environ: Mapping[str, str], root: Path) -> Inventory | None:
    if "amd" not in nodes_present(root):
        return None
    if not (cards := read_cards(root)):
        return Inventory("amd", unread="the kernel's files describe no AMD GPU that this job may open")
    visible, problem = apply_masks(cards, environ)
    masks = amd_masks(environ)
    units = tuple(_unit(card, environ, root) for card in visible)
    return Inventory(
        "amd",
        cards[0].name,
        len(units),
        units=units,
        problems=(problem,) if problem else (),
        masked=bool(masks),
        mask_name="".join(masks[-1:]),
        # HIP and torch differ, by release, on how two masks combine.
        exact=len(masks) < 2 and "GPU_DEVICE_ORDINAL" not in environ,
        order_known=False,  # the script chooses its GPU
    )


def read_cards(root: Path) -> list[Card]:
    """The GPUs that this process may open, in ROCm's order."""
    cards: list[Card] = []
    for number in numbered(root / _KFD / "topology/nodes"):
        node = root / _KFD / f"topology/nodes/{number}"
        properties = _properties(node)
        render = f"renderD{properties.get('drm_render_minor')}"
        # CPUs are nodes too, and a container sees the nodes of GPUs that it was not given.
        if not properties.get("simd_count") or not (root / "dev/dri" / render).exists():
            continue
        directory = root / "sys/class/drm" / render / "device"
        total, used = (
            number_in(directory / "mem_info_vram_total") or 0,
            number_in(directory / "mem_info_vram_used"),
        )
        # The two sizes differ on a partitioned GPU, and on one that uses the host's memory.
        bank = _properties(node / "mem_banks/0").get("size_in_bytes", 0)
        if used is None or abs(bank - total) > total // 50 or properties.get("device_id") == _MI300A:
            total = used = 0
        name = text_of(directory / "product_name").removeprefix("AMD ").removeprefix("Instinct ") or "AMD GPU"
        uuid, pids = f"GPU-{properties.get('unique_id', 0):016x}", _users(root, text_of(node / "gpu_id"))
        cards.append(Card(len(cards), name, uuid, total, max(total - used, 0), pids))
    return cards


def apply_masks(cards: list[Card], environ: Mapping[str, str]) -> tuple[list[Card], Problem | None]:
    """The visible GPUs. Each mask indexes what the one before it leaves, and ends at its first bad entry."""
    visible = cards
    for name in amd_masks(environ):
        offered, visible = visible, []
        for entry in map(str.strip, environ[name].rstrip(", ").split(",")):
            if (card := _named_by(entry, offered)) and card not in visible:
                visible.append(card)
            elif END_OF_MASK.fullmatch(entry):
                break
            else:
                fault = f"GPU {entry[:48]} twice" if card else f"{entry[:48]!r}, which is not a visible GPU"
                left = f"The host has {counted(len(cards), 'GPU')}, and this leaves {len(visible) or 'none'}."
                message = f"{name} names {fault}\n{left}"
                return visible, Problem("device-mask-invalid", message, True, sound_entries=len(visible))
    return visible, None


def _named_by(entry: str, cards: list[Card]) -> Card | None:
    if re.fullmatch(r"[0-9]{1,4}", entry):
        return cards[int(entry)] if int(entry) < len(cards) else None
    matches = (card for card in cards if entry[4:] and card.uuid.lower().startswith(entry.lower()))
    return next(matches, None)


def _users(root: Path, gpu_id: str) -> tuple[int, ...]:
    processes = root / _KFD / "proc"
    return tuple(pid for pid in numbered(processes) if number_in(processes / f"{pid}/vram_{gpu_id}"))


def _unit(card: Card, environ: Mapping[str, str], root: Path) -> Accelerator:
    holders = tuple(host_holder(pid, "/dev/kfd", environ, root) for pid in card.pids)
    free = card.free_bytes if card.total_bytes else None
    return Accelerator(card.number, card.name, card.total_bytes or None, free, holders)


def _properties(directory: Path) -> dict[str, int]:
    lines = re.findall(r"^(\w+) ([0-9]{1,20})$", text_of(directory / "properties"), re.MULTILINE)
    return {name: int(value) for name, value in lines}
