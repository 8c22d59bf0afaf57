"""What one host has to compute on, as a job with a given environment would see it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rankrun_preflight.guard import Guard
from rankrun_preflight.hardware.amd import read_amd
from rankrun_preflight.hardware.facts import Inventory, read_settings
from rankrun_preflight.hardware.kernel import other_node
from rankrun_preflight.hardware.neuron import read_neuron
from rankrun_preflight.hardware.nvidia import read_nvidia, turned_off
from rankrun_preflight.hardware.tpu import has_busy_chip, read_tpu

__all__ = ["Inventory", "has_new_holder", "take_inventory"]


def take_inventory(environ: Mapping[str, str], root: Path = Path("/")) -> Inventory:
    """Never raises: what cannot be read has its reason in `unread`."""
    with Guard("reading the devices") as guard:
        return replace(_read(environ, root), settings=read_settings(environ))
    return Inventory(unread=guard.note)


def has_new_holder(before: Inventory, environ: Mapping[str, str], root: Path = Path("/")) -> bool:
    """Whether a device that serves one process at a time was free `before`, and is not now."""
    free = {unit.index for unit in before.units if unit.exclusive and not unit.holders}
    if (
        free
        and before.kind == "tpu"
        and len(free) == before.count
        and not before.masked
        and has_busy_chip(root)
    ):
        return True
    return bool(free) and any(
        unit.exclusive and unit.holders for unit in take_inventory(environ, root).units if unit.index in free
    )


def _read(environ: Mapping[str, str], root: Path) -> Inventory:
    found = []
    for reader in (read_tpu, read_nvidia, read_neuron):
        if inventory := reader(environ, root):
            if inventory.count:
                return inventory
            found.append(inventory)
    if found:
        return found[0]
    if amd := read_amd(environ, root):  # last, since it may be only the processor's own graphics
        return amd
    if node := other_node(root):
        return Inventory(unread=f"{node} may be an accelerator of a kind that is not read")
    return Inventory(masked=turned_off(environ))
