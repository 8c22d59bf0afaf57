"""The memory of AMD cards, from the kernel's files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...devices.kernel_files import number_in, numbered, text_of

_NODES = "sys/class/kfd/kfd/topology/nodes"
_MI300A = 0x74A0
# A smaller card is likelier to be there for a display, on a host whose jobs use the CPU.
_SMALLEST = 15 << 30


class Card(NamedTuple):
    name: str
    total_bytes: int
    free_bytes: int


def read_cards(root: Path) -> list[Card]:
    """In ROCm's order. All the cards or none: the ranks might use the one that was left out."""
    cards = []
    for number in numbered(root / _NODES):
        node = root / _NODES / str(number)
        properties = _properties(node)
        render = f"renderD{properties.get('drm_render_minor')}"
        # CPUs are nodes too, and a container sees the nodes of cards that it was not given.
        if not properties.get("simd_count") or not (root / "dev/dri" / render).exists():
            continue
        folder = root / "sys/class/drm" / render / "device"
        total, used = number_in(folder / "mem_info_vram_total"), number_in(folder / "mem_info_vram_used")
        if total is None or used is None or total < _SMALLEST or properties.get("device_id") == _MI300A:
            return []
        # The two sizes differ on a partitioned card, and on one that computes in the host's memory.
        if abs(_properties(node / "mem_banks/0").get("size_in_bytes", 0) - total) > total // 50:
            return []
        cards.append(Card(text_of(folder / "product_name") or "an AMD GPU", total, max(total - used, 0)))
    return cards


def visible_cards(cards: list[Card], environ: Mapping[str, str]) -> list[Card]:
    """None of them if a mask may hide them all, and all of them if it names them by identifier."""
    # HIP numbers the cards that ROCr leaves, and takes CUDA's mask in place of its own.
    hip_mask = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    for mask in (environ.get("ROCR_VISIBLE_DEVICES"), hip_mask):
        if mask is None:
            continue
        if "GPU-" in mask:
            return cards
        chosen: dict[int, Card] = {}
        for entry in map(str.strip, mask.split(",")):
            if not re.fullmatch(r"[0-9]{1,4}", entry) or int(entry) >= len(cards):
                break
            chosen[int(entry)] = cards[int(entry)]
        cards = list(chosen.values())
    return cards


def _properties(folder: Path) -> dict[str, int]:
    lines = re.findall(r"^(\w+) ([0-9]{1,20})$", text_of(folder / "properties"), re.MULTILINE)
    return {name: int(value) for name, value in lines}
