"""The logical NeuronCores that a job would see, from `neuron-ls` and from the driver's files in sysfs."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rankrun_preflight.hardware.facts import (
    MASKS,
    Accelerator,
    Inventory,
    Problem,
    counted,
    read_device_settings,
)
from rankrun_preflight.hardware.kernel import holder, number_in, numbered, text_of
from rankrun_preflight.hardware.neuron_specs import DEVICE_COUNTS, NEURON_FAMILIES, neuron_family_of

# The devices that `neuron-ls` lists. Running it does not claim a NeuronCore.

TOOL_DIRECTORY = "opt/aws/neuron/bin"
DEADLINE = 10.0
MAX_CORES = 64  # on one device; a larger count is garbage


@dataclass(frozen=True)
class NeuronDevice:
    """One Neuron device. What was not reported is None or empty.

    `cores` counts logical NeuronCores, each made of `core_size` physical ones.
    """

    index: int
    cores: int | None = None
    core_size: int | None = None
    core_ids: tuple[int, ...] = ()
    memory_bytes: int | None = None
    processes: tuple[tuple[int, str], ...] = ()  # pid and command
    instance_type: str = ""


class NeuronLsError(Exception):
    """`neuron-ls` gave no list. `declined` means that it failed, as on any host without the driver."""

    def __init__(self, message: str, declined: bool = False) -> None:
        super().__init__(message)
        self.declined = declined


def list_devices(environ: Mapping[str, str], root: Path) -> list[NeuronDevice]:
    """The devices that `neuron-ls` lists; empty if it is not installed."""
    directories = [*filter(None, environ.get("PATH", "").split(os.pathsep)), str(root / TOOL_DIRECTORY)]
    tool = shutil.which("neuron-ls", path=os.pathsep.join(directories))
    return _parse(_run(tool, environ)) if tool else []


def _parse(output: str) -> list[NeuronDevice]:
    try:
        rows = json.loads(output)
    except (ValueError, RecursionError):
        raise NeuronLsError("neuron-ls did not print JSON") from None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise NeuronLsError("neuron-ls did not print a list of devices")
    return sorted((_device(row, place) for place, row in enumerate(rows)), key=lambda device: device.index)


def _run(tool: str, environ: Mapping[str, str]) -> str:
    try:
        process = subprocess.Popen(
            [tool, "--json-output"],
            env=dict(environ),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        raise NeuronLsError(f"neuron-ls cannot be run: {error.strerror}", declined=True) from error
    try:
        output, _ = process.communicate(timeout=DEADLINE)
    except subprocess.TimeoutExpired:
        raise NeuronLsError(f"neuron-ls did not answer within {DEADLINE:.0f} s") from None
    finally:
        if process.returncode is None:
            # A process that is stuck in the driver outlives even SIGKILL, so the wait is short.
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate(timeout=1)
    if process.returncode:
        raise NeuronLsError(f"neuron-ls exited with code {process.returncode}", declined=True)
    return output.decode(errors="replace")


def _device(row: dict[str, object], place: int) -> NeuronDevice:
    index = _number(row.get("neuron_device"))
    ids = tuple(core for core in map(_number, _list(row.get("neuroncore_ids"))) if core is not None)
    cores = _number(row.get("nc_count")) or len(ids)
    size = _number(row.get("logical_neuroncore_config"))
    processes = (entry for entry in _list(row.get("neuron_processes")) if isinstance(entry, dict))
    return NeuronDevice(
        place if index is None else index,
        cores if 0 < cores <= MAX_CORES else None,
        size if size in (1, 2) else None,
        ids,
        _number(row.get("memory_size")) or None,
        tuple(
            (pid, _text(entry.get("command"))) for entry in processes if (pid := _number(entry.get("pid")))
        ),
        _text(row.get("instance_type")),
    )


def _number(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 63 else None


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


# The NeuronCores as a job would see them.

MASK = MASKS["neuron"]
SYSFS = "sys/devices/virtual/neuron_device"
_CORE_SIZE_FILE = "opt/aws/neuron/logical_nc_config"  # as EKS nodes set it
_RANGE = re.compile(r"\s*\+?([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?")


def visible_cores(environ: Mapping[str, str]) -> list[int] | None:
    """The NeuronCores in NEURON_RT_VISIBLE_CORES, in order. None if it is unset, malformed or repeats one."""
    try:
        return _parse_mask(environ[MASK]) if environ.get(MASK) else None
    except ValueError:
        return None


def read_neuron(environ: Mapping[str, str], root: Path) -> Inventory | None:
    in_sysfs, nodes = numbered(root / SYSFS, "neuron"), numbered(root / "dev", "neuron")
    unread = "neither neuron-ls nor sysfs describes the Neuron devices"
    try:
        listed = list_devices(environ, root)
    except NeuronLsError as error:
        listed, unread = [], str(error)
        if not (in_sysfs or nodes or error.declined):
            return Inventory(unread=unread)
    # A container sees all of sysfs, but only its own nodes, and perhaps under other numbers.
    devices = listed or [NeuronDevice(index) for index in in_sysfs if index in nodes or not nodes]
    if not devices:
        return Inventory("neuron", unread=unread) if nodes else None
    whole_host = in_sysfs in ([], [device.index for device in devices])
    directory = root / SYSFS / f"neuron{in_sysfs[0] if in_sysfs else 0}"
    family, instance_type = _identify(devices, directory, root)
    size = _core_size(devices[0], family, environ, root)
    inventory = Inventory("neuron", family, logical_core_size=size, instance_type=instance_type)
    per_device = _physical_cores(devices, family, directory) // size
    if not per_device:
        return replace(inventory, unread=unread)
    units: list[Accelerator] = []
    for device in devices:
        # If the devices are renumbered, sysfs would describe somebody else's device.
        used = _used_bytes(root / SYSFS / f"neuron{device.index}", per_device, size) if whole_host else None
        units += _cores(device, len(units), used or [None] * per_device, family, environ, root)
    ids = [core for device in devices for core in device.core_ids]
    renumbered = ids != list(range(len(ids)))
    # A mask that names only ids that neuron-ls shows is assumed to use those ids, and not to count from 0.
    if renumbered and len(ids) == len(units) and set(visible_cores(environ) or [-1]) <= set(ids):
        units = [replace(unit, index=core) for unit, core in zip(units, ids, strict=True)]
    visible, problem = _apply_mask(units, environ)
    return replace(
        inventory,
        count=len(visible),
        units=tuple(visible),
        problems=(problem,) if problem else (),
        masked=bool(environ.get(MASK)),
        exact=(bool(listed) or whole_host) and not (renumbered and environ.get(MASK)),
        cores_per_device=per_device,
    )


def _identify(devices: list[NeuronDevice], directory: Path, root: Path) -> tuple[str, str]:
    """The family and the instance type. Sysfs calls only the family "instance_type"."""
    names = [
        devices[0].instance_type,
        text_of(directory / "info/architecture/instance_type"),
        text_of(directory / "info/architecture/device_name"),
        text_of(root / "sys/devices/virtual/dmi/id/product_name"),
    ]
    instance_type = next((name for name in names if re.fullmatch(r"(inf|trn)[\w-]+\.\w+", name)), "")
    if family := next(filter(None, map(neuron_family_of, names)), ""):
        return family, instance_type
    alike = {
        name for name, known in NEURON_FAMILIES.items() if known.device_gib << 30 == devices[0].memory_bytes
    }
    if len(alike) > 1:
        alike &= {name for (name, _), count in DEVICE_COUNTS.items() if count == len(devices)}
    return alike.pop() if len(alike) == 1 else "", instance_type


def _core_size(device: NeuronDevice, family: str, environ: Mapping[str, str], root: Path) -> int:
    """The physical NeuronCores in a logical one. A family's default is also its maximum."""
    default = 2 if device.core_size else 1
    if family:
        default = NEURON_FAMILIES[family].default_core_size
    of_the_host = re.search(r"NEURON_LOGICAL_NC_CONFIG=([12])", text_of(root / _CORE_SIZE_FILE))
    chosen = read_device_settings(environ).logical_core_size or device.core_size
    return min(chosen or (int(of_the_host[1]) if of_the_host else default), default)


def _physical_cores(devices: list[NeuronDevice], family: str, directory: Path) -> int:
    """The physical NeuronCores of one device; 0 if unknown."""
    told = next((device for device in devices if device.cores), NeuronDevice(0))
    if told.cores and told.core_size:
        return told.cores * told.core_size
    if family and NEURON_FAMILIES[family].default_core_size > 1:
        return NEURON_FAMILIES[family].physical_cores  # a count without a size could be logical or physical
    in_sysfs = min(number_in(directory / "core_count") or 0, MAX_CORES)
    return told.cores or in_sysfs or (NEURON_FAMILIES[family].physical_cores if family else 0)


def _used_bytes(directory: Path, cores: int, size: int) -> list[int | None]:
    def used(core: int) -> int | None:
        parts = [
            number_in(directory / f"neuron_core{physical}/stats/memory_usage/device_mem/total")
            for physical in range(core * size, (core + 1) * size)
        ]
        return None if parts[0] is None else sum(filter(None, parts))

    return [used(core) for core in range(cores)]


def _cores(
    device: NeuronDevice,
    first: int,
    used: list[int | None],
    family: str,
    environ: Mapping[str, str],
    root: Path,
) -> list[Accelerator]:
    memory = device.memory_bytes or (NEURON_FAMILIES[family].device_gib << 30 if family else 0)
    total = memory // len(used) or None
    holders = tuple(holder(pid, environ, root, command) for pid, command in dict(device.processes).items())
    return [
        Accelerator(
            first + offset,
            family,
            total,
            None if total is None or taken is None else max(total - taken, 0),
            # Memory in use shows which of the device's NeuronCores its holders have.
            () if taken == 0 and any(used) else holders,
            exclusive=True,
        )
        for offset, taken in enumerate(used)
    ]


def _apply_mask(
    units: list[Accelerator], environ: Mapping[str, str]
) -> tuple[list[Accelerator], Problem | None]:
    if not environ.get(MASK):
        return units, None
    try:
        cores = _parse_mask(environ[MASK])
    except ValueError as error:
        return [], Problem("device-mask-invalid", f"{MASK} {error}", certain=True)
    by_index = {unit.index: unit for unit in units}
    visible = [by_index[core] for core in cores if core in by_index]
    for place, core in enumerate(cores):
        if core not in by_index:
            message = f"{MASK} names NeuronCore {core}, and the host has {counted(len(units), 'NeuronCore')}"
            return visible, Problem("device-mask-invalid", message, certain=True, sound_entries=place)
    return visible, None


def _parse_mask(mask: str) -> list[int]:
    cores: dict[int, None] = {}
    for entry in mask.split(","):
        match = _RANGE.fullmatch(entry)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"has {entry[:48]!r}, which is not a number or a range like 0-7")
        for core in range(int(match[1]), int(match[2] or match[1]) + 1):
            if core in cores:
                raise ValueError(f"names NeuronCore {core} twice")
            cores[core] = None
    return list(cores)
