"""Takes the inventory of this host's accelerators, by asking each vendor's reader in turn."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rankrun_preflight.guard import Guard
from rankrun_preflight.hardware.amd import read_amd
from rankrun_preflight.hardware.facts import Inventory, read_device_settings
from rankrun_preflight.hardware.infiniband import read_ports
from rankrun_preflight.hardware.kernel import unknown_device_node
from rankrun_preflight.hardware.neuron import read_neuron
from rankrun_preflight.hardware.nvidia import read_nvidia, turned_off
from rankrun_preflight.hardware.tpu import has_busy_chip, read_tpu

__all__ = ["Inventory", "has_new_holder", "take_inventory"]


def take_inventory(environ: Mapping[str, str], root: Path = Path("/")) -> Inventory:
    """The accelerators that a job with this environment would see. If reading fails, `unread` says why."""
    with Guard("reading the devices") as guard:
        settings, ports = read_device_settings(environ), read_ports(environ, root)
        return replace(_read(environ, root), settings=settings, ports=ports)
    return Inventory(unread=guard.note)


def has_new_holder(before: Inventory, environ: Mapping[str, str], root: Path = Path("/")) -> bool:
    """Whether a process has taken an exclusive device that was free in `before`."""
    free = {unit.index for unit in before.units if unit.exclusive and not unit.holders}
    if not free:
        return False
    whole_tpu_was_free = before.kind == "tpu" and len(free) == before.count and not before.masked
    if whole_tpu_was_free and has_busy_chip(root):
        return True
    units = take_inventory(environ, root).units
    return any(unit.exclusive and unit.holders for unit in units if unit.index in free)


def _read(environ: Mapping[str, str], root: Path) -> Inventory:
    found = []
    for reader in (read_tpu, read_nvidia, read_neuron):
        if inventory := reader(environ, root):
            if inventory.count:
                return inventory
            found.append(inventory)
    if found:
        return found[0]
    if amd := read_amd(environ, root):  # last, since it may be only the CPU's integrated graphics
        return amd
    if node := unknown_device_node(root):
        return Inventory(unread=f"{node} may be an accelerator of a kind that rankrun cannot read")
    return Inventory(masked=turned_off(environ))
