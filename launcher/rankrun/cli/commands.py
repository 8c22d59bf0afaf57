"""What each subcommand does. Each takes the options as typed, and returns the exit code."""

import contextlib
import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import click

from rankrun.cli import dry_run
from rankrun.cli.checks import memory_request
from rankrun.cli.counting import ranks_per_node
from rankrun.cli.planning import check_folder, make_plan
from rankrun.cli.settings import Settings
from rankrun.cli.spreading import make_mission
from rankrun.cli.values import UsageError
from rankrun.control.local_checks import NO_DEVICE, NO_MODEL
from rankrun.launch import launch
from rankrun.output.torchelastic import write_error_file
from rankrun.plan import Command, Plan
from rankrun.remote.driver import Mission, drive
from rankrun.report import Ending, Report, write_json
from rankrun.runs.folder import RunFolder
from rankrun.runs.recorder import Recorder
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.memory import LayoutError, assess, device_found
from rankrun_preflight.redaction import Redactor

Typed = Mapping[str, Sequence[str]]


def run(typed: Typed, words: Sequence[str]) -> int:
    """Check a distributed job, start its ranks and supervise them. Takes all of torchrun's options."""
    return _launch(Settings(typed, os.environ), words, check_only=False)


def check(typed: Typed, words: Sequence[str]) -> int:
    """Make the checks that a launch would make, then stop."""
    return _launch(Settings(typed, os.environ), words, check_only=True)


def memory(typed: Typed, words: Sequence[str]) -> int:
    """Estimate what training a model needs on each core, with no launch and no device present."""
    if words:
        raise UsageError(f"unexpected argument {words[0]}; name the model with --model")
    settings = Settings(typed, os.environ)
    world_size, nproc = _layout(settings)
    request = memory_request(settings, nproc)
    _prepare(settings)
    device = request and (request.device or device_found(os.environ, nproc))
    if request and device:
        try:
            budget = assess(request.model, replace(request.training, world_size=world_size), device)
        except LayoutError as error:
            raise UsageError(str(error)) from error
        result, text, details = budget.check(), budget.render(), {"memory": budget.to_json()}
    else:
        result = CheckResult.unchecked("memory", NO_DEVICE if request else NO_MODEL)
        text, details = "", {}
    result = result.strict() if settings["strict"] else result
    report = Report(Ending.refused() if result.status == "fail" else Ending("ok", 0), (result,))
    if not settings["json"]:
        click.echo("\n\n".join(filter(None, [text, _conclusion(result)])))
    _publish(settings, {**report.to_json(), **details})
    return report.ending.exit_code


def carry_out(settings: Settings, intent: Plan | Mission) -> Report:
    speaks = isinstance(intent, Plan) and intent.voice not in ("deputy", "none")
    if not speaks:  # another launcher says them
        settings.notes.clear()
    _prepare(settings)
    title = _title(settings, intent)
    is_a_run = not (intent.preflight.only if isinstance(intent, Plan) else intent.job.check_only)
    recorder = Recorder(RunFolder(os.environ, title) if is_a_run else None)
    report = launch(intent, recorder) if isinstance(intent, Plan) else drive(intent, recorder)
    _publish(settings, report.to_json(), to_console=speaks or isinstance(intent, Mission))
    if path := settings["html"]:
        from rankrun.runs.page import write_page  # only a launch that asks for it pays

        try:
            write_page(path, report.to_json(), recorder.scene, title)
        except OSError as error:
            _say(f"cannot write the page {path}: {error.strerror}")
    return report


def _launch(settings: Settings, words: Sequence[str], check_only: bool) -> int:
    intent = make_mission(settings, words, check_only) or make_plan(settings, words, check_only)
    if settings["dry_run"]:
        for key in ("report", "html", "json"):
            settings.note_unused(key, "a dry run has no outcome")
        _prepare(settings)
        click.echo(
            dry_run.describe(intent, os.environ)
            if isinstance(intent, Plan)
            else dry_run.describe_mission(intent)
        )
        return 0
    report = carry_out(settings, intent)
    # As torchrun does, for a scheduler that reads the launcher's own error file.
    if report.ending.outcome == "failed" and (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        headline, _, details = report.findings[0].message.partition("\n")
        write_error_file(path, headline, details, report.ending.exit_code)
    return report.ending.exit_code


def _title(settings: Settings, intent: Plan | Mission) -> str:
    if isinstance(intent, Mission):
        words = intent.job.words or (settings.job.script or "", *settings.job.arguments)
    elif intent.command.source:
        return "rankrun.spawn"
    else:
        words = (intent.command.target or "", *intent.command.arguments)
    given = {name: value or "" for name, value in settings["env"] if value}
    return shlex.join(Redactor({**os.environ, **given}, words).arguments)


def _prepare(settings: Settings) -> None:
    for key in ("report", "html"):
        if (path := settings[key]) and (os.path.isdir(path) or path.endswith(os.sep)):
            raise settings.error(key, f"{path} is a folder; name a file")
        if path and not os.path.exists(path):
            check_folder(settings, key, os.path.dirname(path))
    for note in settings.notes:
        _say(note)


def _publish(settings: Settings, document: dict[str, Any], to_console: bool = True) -> None:
    if settings["json"] and to_console:
        click.echo(json.dumps(document, indent=2))
    if path := settings["report"]:
        try:
            write_json(document, path)
        except OSError as error:
            _say(f"cannot write the report {path}: {error.strerror}")


def _layout(settings: Settings) -> tuple[int, int]:
    """The cores in the job, and those on this host."""
    one_replica = settings["tp"] * settings["pp"] * settings["cp"]
    if settings.place("nproc_per_node"):
        nproc = ranks_per_node(settings, Command("script", None, (), sys.executable), os.environ)
        return settings["world_size"] or settings["nnodes"] * nproc, nproc
    world_size = settings["world_size"] or max(one_replica, settings["nnodes"])
    return world_size, max(1, world_size // settings["nnodes"])


def _conclusion(result: CheckResult) -> str:
    """The table above it has the details."""
    if not result.findings:
        return f"memory {result.status}: {result.note}"
    return "\n\n".join(replace(f, message=f.message.partition("\n")[0]).render() for f in result.findings)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # nobody is listening, which must not end the job
        click.echo(f"rankrun: {text}", err=True)
