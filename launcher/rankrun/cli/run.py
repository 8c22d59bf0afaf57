"""`rankrun run`, the default command.

Importing the framework in the forkserver is the slowest part of a launch. So this module starts the
forkserver first, and imports most of rankrun while that is under way.
"""

import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from rankrun.cli.output import prepare_output, say, write_report
from rankrun.config.options import Options, RawOptions
from rankrun.config.planning import make_plan
from rankrun.config.remote import make_remote_plan
from rankrun.config.settings import Settings
from rankrun.core.plan import Plan
from rankrun.core.report import Report
from rankrun.ranks.forkserver import Forkserver
from rankrun_preflight.guard import guard_and_report, use_redactor

if TYPE_CHECKING:
    from rankrun.driver.driver import RemotePlan
    from rankrun.runs.recorder import RunRecorder


def run(raw: RawOptions, words: Sequence[str]) -> int:
    return plan_and_execute(Settings(raw, os.environ), words, check_only=False)


def plan_and_execute(settings: Settings, words: Sequence[str], check_only: bool) -> int:
    plan = make_remote_plan(settings, words, check_only) or make_plan(settings, words, check_only)
    if settings.dry_run:
        from rankrun.cli.dry_run import describe

        for option in (Options.report, Options.html, Options.json):
            settings.note_unused(option, "a dry run has no outcome")
        prepare_output(settings)
        click.echo(describe(plan, settings))
        return 0
    report = execute(settings, plan)
    # Like torchrun, write the launcher's own error file, which a scheduler may read.
    if report.ending.outcome == "failed" and (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        with guard_and_report("the error file", say):
            from rankrun.ranks.output.log_files import write_error_file

            headline, _, details = report.findings[0].message.partition("\n")
            write_error_file(path, headline, details, report.ending.exit_code)
    return report.ending.exit_code


def execute(settings: Settings, plan: "Plan | RemotePlan") -> Report:
    """Runs the job on this node, or drives it on other hosts, and writes the reports that were asked for."""
    if isinstance(plan, Plan):
        forkserver = Forkserver(plan)
        from rankrun.launch import launch

        recorder, title = _begin(settings, plan, prints_notes=plan.prints_messages)
        report = launch(plan, recorder, forkserver=forkserver)
        _finish(settings, report, recorder, title, to_console=plan.prints_messages)
    else:
        from rankrun.driver.driver import drive

        recorder, title = _begin(settings, plan, prints_notes=False)
        report = drive(plan, recorder)
        _finish(settings, report, recorder, title, to_console=True)
    return report


def _begin(settings: Settings, plan: "Plan | RemotePlan", prints_notes: bool) -> "tuple[RunRecorder, str]":
    """Returns the run's recorder, and its title: the command line with its secrets masked."""
    from rankrun.runs.directory import RunDirectory
    from rankrun.runs.recorder import RunRecorder

    if not prints_notes:  # the launcher that reports for the job has the same notes
        settings.notes.clear()
    prepare_output(settings)
    if isinstance(plan, Plan):
        words = (plan.command.target or "", *plan.command.arguments)
        check_only, is_spawn = plan.preflight.only, bool(plan.command.source)
    else:
        words = plan.job.words or (settings.job.script or "", *settings.job.arguments)
        check_only, is_spawn = plan.job.check_only, False
    title, directory = "", None
    with guard_and_report("the run directory", say):
        use_redactor(redactor := settings.redactor(words))
        title = "rankrun.spawn" if is_spawn else shlex.join(redactor.arguments)
        if not check_only:
            directory = RunDirectory(os.environ, title)
    return RunRecorder(directory), title


def _finish(
    settings: Settings, report: Report, recorder: "RunRecorder", title: str, to_console: bool
) -> None:
    if recorder.fault:
        say(recorder.fault)
    with guard_and_report("the report", say):
        write_report(settings, report.to_json(), to_console)
    if path := settings.html:
        with guard_and_report("the HTML page", say):
            from rankrun.runs.page import write_page

            try:
                write_page(path, report.to_json(), recorder.status_view, title)
            except OSError as error:
                say(f"cannot write the page {path}: {error.strerror}")
