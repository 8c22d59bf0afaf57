"""`rankrun memory`, and the question that a launch puts to the memory check."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from rankrun.config.options import MEMORY, MEMORY_SETTINGS, Typed
from rankrun.config.reporting import bar_character, prepare, publish
from rankrun.config.settings import Settings
from rankrun.core.report import Ending, Report, UsageError
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.memory.reading import ReadingError, read_file
from rankrun_preflight.memory.request import Request, Script, UnanswerableError, read_settings
from rankrun_preflight.script.traits import find_traits
from rankrun_preflight.userfiles import UnreadableFileError, read_text

_MAX_SCRIPT_BYTES = 16 << 20
_ALSO_FOR_NEURON = ("device", "tp", "pp", "cp")


def command(typed: Typed, words: Sequence[str]) -> int:
    """Estimate what a job needs on each core, with no launch and no device present.

    Settings that SCRIPT is given as Hugging Face Trainer, MaxText or vLLM arguments are read from there.
    """
    settings = Settings(typed, os.environ)
    if words and not words[1:] and settings["model"] is None and not words[0].endswith(".py"):
        raise UsageError(f"unexpected argument {words[0]}; name the model with --model")
    script = words or [word for word in (settings.job.script, *settings.job.arguments) if word]
    ranks, ranks_on_host = _ranks(settings)
    request = memory_request(settings, ranks_on_host, script[1:], for_launch=False)
    if request.device and request.device.cores and settings["nnodes"] > 1 and not _counts_ranks(settings):
        ranks = settings["nnodes"] * request.device.cores_per_host
    if ranks:
        request = replace(request, given={**request.given, "world_size": ranks})
    prepare(settings)
    result, text, details = _answer(request, script, ranks_on_host, settings["strict"])
    result = result.strict() if settings["strict"] else result
    report = Report(Ending.refused() if result.status == "fail" else Ending("ok", 0), (result,))
    if not settings["json"]:
        click.echo(text)
    publish(settings, {**report.to_json(), **details})
    return report.ending.exit_code


def memory_request(settings: Settings, nproc: int, arguments: Sequence[str], for_launch: bool) -> Request:
    """Raises UsageError for whatever is wrong without knowing the job's ranks."""
    given = {o.key: settings[o.key] for o in MEMORY_SETTINGS if settings.place(o.key)}
    files = tuple(settings["settings_from"])
    request = Request(given=given, preset=settings["preset"] or "", settings_files=files)
    for path, place in zip(files, settings.places("settings_from"), strict=True):
        try:
            read_file(path, given.get("world_size", 1))
        except ReadingError as error:
            raise UsageError(f"{place}: {error}") from error
    if settings["device"]:
        from rankrun_preflight.memory.device import UnknownDeviceError, device_named

        try:
            request = replace(request, device=device_named(settings["device"], nproc))
        except UnknownDeviceError as error:
            raise settings.error("device", error) from error
    if settings["model"] is not None:
        return _with_model(request, settings, for_launch)
    for option in MEMORY if not (files or arguments) else ():
        if option.key not in _ALSO_FOR_NEURON:
            settings.note_unused(option.key, "no --model is given")
    return request


def _with_model(request: Request, settings: Settings, for_launch: bool) -> Request:
    from rankrun_preflight.memory import models
    from rankrun_preflight.memory import settings as job
    from rankrun_preflight.memory.layout import LayoutError, validate_layout

    try:
        model = models.read_model(settings["model"])
    except models.ModelError as error:
        if for_launch and isinstance(error, models.HubUnavailableError):  # as on many a compute node
            return replace(request, no_model=str(error))
        raise settings.error("model", error) from error
    degrees = {key: request.given.get(key, 1) for key in ("tp", "pp", "cp")}
    world_size = request.given.get("world_size") or degrees["tp"] * degrees["pp"] * degrees["cp"]
    try:
        validate_layout(job.Settings(world_size=world_size, **degrees), model.shape, pads_heads=True)
    except LayoutError as error:
        raise UsageError(str(error)) from error
    return replace(request, model=model)


def _answer(
    request: Request, words: Sequence[str], ranks_on_host: int, strict: bool
) -> tuple[CheckResult, str, dict[str, Any]]:
    from rankrun_preflight.memory.answer import answer
    from rankrun_preflight.memory.layout import LayoutError

    script = Script(words[0] if words else None, words[1:], os.environ, _traits(words[:1]))
    try:
        budget = answer(request, script, read_settings(request, script), ranks_on_host)
    except UnanswerableError as reason:
        return CheckResult.unchecked("memory", str(reason)), f"memory unchecked: {reason}", {}
    except LayoutError as error:
        raise UsageError(str(error)) from error
    return budget.check(), budget.text(bar_character(), strict), {"memory": budget.to_json()}


def _traits(paths: Sequence[str]) -> frozenset[str]:
    try:
        return frozenset(find_traits([read_text(path, _MAX_SCRIPT_BYTES).encode() for path in paths]))
    except UnreadableFileError:  # a module's name, or a script on another machine
        return frozenset()


def _ranks(settings: Settings) -> tuple[int | None, int]:
    """The cores in the job, if they are stated, and those on this host."""
    if settings.place("nproc_per_node"):
        from rankrun.config.nproc import ranks_per_node
        from rankrun.core.plan import Command

        nproc = ranks_per_node(settings, Command("script", None, (), sys.executable), os.environ)
        return settings["world_size"] or settings["nnodes"] * nproc, nproc
    one_replica = settings["tp"] * settings["pp"] * settings["cp"]
    cores = settings["world_size"] or max(one_replica, settings["nnodes"])
    stated = settings["world_size"] or settings["nnodes"] > one_replica
    return cores if stated else None, max(1, cores // settings["nnodes"])


def _counts_ranks(settings: Settings) -> bool:
    return bool(settings.place("nproc_per_node") or settings["world_size"])
