"""From settings to what the checks are asked to do."""

from dataclasses import fields, replace

from rankrun.cli import values
from rankrun.cli.options import MEMORY
from rankrun.cli.settings import Settings
from rankrun.cli.values import UsageError
from rankrun.control import comparison
from rankrun.plan import CHECKS, MemoryRequest, Preflight
from rankrun_preflight.devices.check import CODES as DEVICE_CODES
from rankrun_preflight.known_issues.catalogue import CatalogueError, load_catalogue
from rankrun_preflight.memory import (
    LayoutError,
    ModelError,
    Training,
    UnknownDeviceError,
    device_named,
    read_model,
)
from rankrun_preflight.reachability import SKIPPABLE as REACHABILITY_CODES
from rankrun_preflight.scan import CODES as SCAN_CODES
from rankrun_preflight.scan.baseline import without_accepted
from rankrun_preflight.scan.knowledge import Knowledge
from rankrun_preflight.textfile import UnreadableFileError

_SKIPPABLE = (
    *CHECKS,
    *SCAN_CODES,
    "memory-tight",
    *comparison.SKIPPABLE,
    *REACHABILITY_CODES,
    "changed-since-last-good",
    *DEVICE_CODES,
    "ranks-waiting",
    "collectives-differ",
)
_ALSO_FOR_NEURON = ("device", "tp", "pp", "cp")


def preflight(settings: Settings, nproc: int, check_only: bool) -> Preflight:
    try:
        catalogue = load_catalogue(settings["known_issues"])
        if settings["scan_knowledge"]:
            Knowledge(settings["scan_knowledge"])
        if settings["scan_baseline"]:
            without_accepted((), settings["scan_baseline"])
    except (CatalogueError, UnreadableFileError) as error:
        raise UsageError(str(error)) from error
    skip = set(CHECKS if settings["no_preflight"] else ())
    skippable = values.choice((*_SKIPPABLE, *catalogue.codes), listed=CHECKS)
    for names, place in zip(settings["skip"], settings.places("skip"), strict=True):
        try:
            skip.update(map(skippable, names))
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from error
    return Preflight(
        only=check_only,
        skip=frozenset(skip),
        strict=settings["strict"],
        scan_knowledge=tuple(settings["scan_knowledge"]),
        scan_baseline=settings["scan_baseline"],
        runtime=settings["runtime"],
        probe_timeout=settings["probe_timeout"],
        memory=None if "memory" in skip else memory_request(settings, nproc),
        named_device=settings["device"] or "",
        catalogue=catalogue,
        shared_dirs=tuple(settings["shared_dir"]),
        output_dirs=tuple(settings["output_dir"]),
    )


def memory_request(settings: Settings, nproc: int) -> MemoryRequest | None:
    try:
        device = device_named(settings["device"], nproc) if settings["device"] else None
    except UnknownDeviceError as error:
        raise settings.error("device", error) from error
    if settings["model"] is None:
        for option in MEMORY:
            if option.key not in _ALSO_FOR_NEURON:
                settings.note_unused(option.key, "no --model is given")
        return None
    try:
        model = read_model(settings["model"])
    except ModelError as error:
        raise settings.error("model", error) from error
    training = Training(**{f.name: settings[f.name] for f in fields(Training) if f.name != "world_size"})
    try:
        world_size = settings["world_size"] or training.tp * training.pp * training.cp
        replace(training, world_size=world_size).validate(model.shape.layers if model.shape else None)
    except LayoutError as error:
        raise UsageError(str(error)) from error
    return MemoryRequest(model, training, device, settings["world_size"])
