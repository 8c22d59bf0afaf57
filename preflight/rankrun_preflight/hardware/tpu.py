"""The TPU chips on the PCI bus, and the processes that hold a chip or libtpu's lock."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path

from rankrun_preflight.hardware import kernel
from rankrun_preflight.hardware.facts import MASKS, Accelerator, Inventory, Problem, counted
from rankrun_preflight.hardware.kernel import numbered, target_of, tpu_functions

MASK = MASKS["tpu"]
OLD_MASK = "TPU_VISIBLE_DEVICES"
TPU_LOCK_FILE = "/tmp/libtpu_lockfile"
# Each half of a 7x chip is a PCI function, and torch-xla starts a process for each.
PROCESSES_PER_CHIP = {"v7x": 2}
_ACCEL_FAMILIES = ("v2", "v3", "v4")
# JAX counts only the first PCI function of such a chip.
_MANY_FUNCTION_FAMILIES = ("v7x", "v8t", "v8i")


def read_tpu(environ: Mapping[str, str], root: Path) -> Inventory | None:
    families = tpu_functions(root)
    if not families:
        unread = "the PCI bus shows no TPU of a known kind"
        return Inventory("tpu", unread=unread) if numbered(root / "dev", "accel") else None
    family = next(iter(families.values()))
    on_bus = _nodes_by_chip(list(families), family, root)
    # A container sees the whole bus, but only the device nodes of its own chips.
    chips = [nodes for nodes in on_bus if any((root / node[1:]).exists() for node in nodes)] or on_bus
    pids = kernel.openers([node for nodes in chips for node in nodes], root)
    units = []
    for index, nodes in enumerate(chips):
        owners = sorted({pid for node in nodes for pid in pids[node]})
        held_by = tuple(kernel.holder(pid, environ, root) for pid in owners)
        units.append(Accelerator(index, family, holders=held_by, exclusive=True))
    name = MASK if environ.get(MASK, "").strip() else OLD_MASK
    mask = environ.get(name, "").strip()
    halves = PROCESSES_PER_CHIP.get(family, 1)
    fault = _mask_fault(name, mask, len(on_bus) * halves) if mask else None
    indexes = [int(entry) for entry in mask.split(",")] if mask and not fault else []
    # A mask that cannot be applied here uses the host's chip numbers, or counts halves of chips.
    followed = bool(indexes) and max(indexes) < len(units)
    visible = [units[index] for index in indexes] if followed else units
    # The runtime's numbering is certain only if the bus and the device nodes are in the same order.
    numbers = [int(re.sub(r"\D", "", nodes[0])) for nodes in chips]
    order_known = halves == 1 and numbers == sorted(numbers)
    return Inventory(
        "tpu",
        family,
        len(visible),
        units=tuple(visible),
        problems=tuple(problem for problem in (fault, _lock_problem(environ, root)) if problem),
        masked=bool(mask),
        exact=chips == on_bus and (not mask or (followed and order_known)),
        order_known=order_known,
    )


def has_busy_chip(root: Path) -> bool:
    """Whether a chip's VFIO group is busy. The kernel may hold it for a moment after its process exits."""
    families = tpu_functions(root)
    chips = _nodes_by_chip(list(families), next(iter(families.values()), ""), root)
    for node in (node for nodes in chips for node in nodes if "/vfio/" in node):
        try:
            os.close(os.open(root / node[1:], os.O_RDWR))
        except OSError as error:
            if error.errno == errno.EBUSY:
                return True
    return False


def _nodes_by_chip(functions: list[Path], family: str, root: Path) -> list[list[str]]:
    chips: dict[str, list[str]] = {}
    for index, function in enumerate(functions):
        group = os.path.basename(target_of(function / "iommu_group"))
        vfio = f"/dev/vfio/{group if group.isdecimal() else index}"
        by_accel = family in _ACCEL_FAMILIES and not (group and (root / vfio[1:]).exists())
        address = function.name.rpartition(".")[0] if family in _MANY_FUNCTION_FAMILIES else function.name
        chips.setdefault(address, []).append(f"/dev/accel{index}" if by_accel else vfio)
    return list(chips.values())


def _mask_fault(name: str, mask: str, limit: int) -> Problem | None:
    """What is wrong with the mask. It is never certain, since libtpu's parser is not published."""
    entries = [entry.strip() for entry in mask.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,4}", entry) for entry in entries):
        fault = f"is {mask[:48]!r}, which is not a list like 0,1"
    elif len(set(map(int, entries))) < len(entries):
        fault = "names a chip twice"
    elif (highest := max(map(int, entries))) >= limit:
        fault = f"names chip {highest}, and the host has {counted(limit, 'TPU device')}"
    else:
        return None
    return Problem("device-mask-invalid", f"{name} {fault}")


def _lock_problem(environ: Mapping[str, str], root: Path) -> Problem | None:
    bounds = (
        environ.get("TPU_CHIPS_PER_PROCESS_BOUNDS") or environ.get("TPU_CHIPS_PER_HOST_BOUNDS") or "2,2,1"
    )
    many_loads = environ.get("ALLOW_MULTIPLE_LIBTPU_LOAD", "").lower() in ("1", "true", "t", "yes", "y")
    if bounds != "2,2,1" or many_loads or environ.get("TPU_LOAD_LIBRARY") in ("0", "1"):
        return None  # libtpu takes no lock
    file = root / TPU_LOCK_FILE[1:]
    # Recent builds lock a file of their own when they cannot open this one.
    can_open = os.access(file, os.R_OK | os.W_OK)
    if (pid := kernel.locker(file, root)) is not None:
        message = f"another process holds the TPU lock, {TPU_LOCK_FILE}\n{kernel.holder(pid, environ, root)}"
        return Problem("tpu-lock-held", message, certain=can_open)
    try:
        owner = file.stat().st_uid
    except OSError:
        return None
    if can_open:
        return None
    message = (
        f"{TPU_LOCK_FILE} belongs to {kernel.user_name(owner)}, and this user cannot open it\n"
        "Most builds of libtpu then refuse to load, and JAX may fall back to the CPU."
    )
    return Problem("tpu-lock-stale", message)
