"""`rankrun` and `rankrun check`. Each takes the options as typed, and returns the exit code.

Most of rankrun is imported only once the template has begun its own, far longer import.
"""

import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from rankrun.config.options import Typed
from rankrun.config.placement import size_warnings
from rankrun.config.planning import make_plan
from rankrun.config.remote import make_remote_plan
from rankrun.config.reporting import prepare, publish, say
from rankrun.config.settings import Settings
from rankrun.core.plan import CHECKS, REHEARSAL, Plan
from rankrun.core.report import Report
from rankrun.driver.driver import RemotePlan
from rankrun.ranks.forkserver import Forkserver
from rankrun_preflight.guard import sparing_the_job, use_redactor
from rankrun_preflight.ranksets import format_ranks, name_hosts

if TYPE_CHECKING:
    from rankrun.driver.driver import RemotePlan


# `--dry-run`: the plan in words, with nothing started.


def describe(intent: Plan | RemotePlan, settings: Settings) -> str:
    rows = _of_plan(intent, settings) if isinstance(intent, Plan) else _of_remote_plan(intent, settings)
    warnings = (
        intent.warnings
        if isinstance(intent, Plan)
        else size_warnings(settings, len(intent.remote_hosts.hosts))
    )
    rows += [("warning", f"{each.message}; {each.fix}") for each in warnings]
    return "\n".join(f"{label:12}{text}" for label, text in rows)


def _of_plan(plan: Plan, settings: Settings) -> list[tuple[str, str]]:
    meeting, environ = plan.rendezvous, settings.environ
    redactor = settings.redactor(plan.command.argv(0))
    shown = redactor.shown
    nodes = "1" if meeting.nnodes == 1 else f"{meeting.nnodes}, meeting at {meeting.endpoint}"
    if meeting.elasticity:
        nodes = f"{meeting.elasticity.least} to {nodes}"
    if meeting.nnodes > 1 and meeting.node_rank is not None:
        nodes += f"; this is node {meeting.node_rank}"
    added = {name: value for name, value in plan.environment.items() if environ.get(name) != value}
    checks = (*CHECKS, REHEARSAL) if plan.preflight.rehearsal else CHECKS
    return [
        ("command", shlex.join(redactor.arguments) if plan.command.target else "none"),
        ("nodes", nodes),
        ("ranks here", str(plan.nproc)),
        ("checks", ", ".join(name for name in checks if name not in plan.preflight.skip) or "none"),
        ("restarts", str(plan.supervision.max_restarts)),
        *(("flag", f"{flag.name} = {shown('argument', flag.name, flag.describe())}") for flag in plan.flags),
        *(("variable", f"{name}={shown('variable', name, value)}") for name, value in sorted(added.items())),
        *(("cpus", f"local rank {local}: {format_ranks(cpus)}") for local, cpus in enumerate(plan.cpus)),
        *([("logs", plan.output.log_dir)] if plan.output.log_dir else []),
    ]


def _of_remote_plan(remote_plan: RemotePlan, settings: Settings) -> list[tuple[str, str]]:
    remote_hosts, job = remote_plan.remote_hosts, remote_plan.job
    names = [host.name for host in remote_hosts.hosts if host.name]
    return [
        ("command", shlex.join(settings.redactor(job.words).arguments) or "from the job file"),
        ("platform", remote_hosts.platform),
        ("nodes", f"{len(remote_hosts.hosts)}" + f": {name_hosts(names)}" * bool(names)),
        ("started by", shlex.join(remote_hosts.transports[0].argv).partition("'")[0].strip() + " ..."),
        ("forwarded", ", ".join(sorted(job.environment)) or "nothing more"),
    ]


def run(typed: Typed, words: Sequence[str]) -> int:
    """Check a distributed job, start its ranks and supervise them. Takes all of torchrun's options."""
    return _launch(Settings(typed, os.environ), words, check_only=False)


def check(typed: Typed, words: Sequence[str]) -> int:
    """Make the checks that a launch would make, then stop."""
    return _launch(Settings(typed, os.environ), words, check_only=True)


def carry_out(settings: Settings, intent: "Plan | RemotePlan") -> Report:
    forkserver = Forkserver(intent) if isinstance(intent, Plan) else None
    from rankrun.runs.directory import RunFolder
    from rankrun.runs.recorder import RunRecorder

    speaks = isinstance(intent, Plan) and intent.speaks
    if not speaks:  # the launcher that does says them
        settings.notes.clear()
    prepare(settings)
    title, folder = "", None
    is_a_run = not (intent.preflight.only if isinstance(intent, Plan) else intent.job.check_only)
    with sparing_the_job("the run folder", say):
        use_redactor(redactor := settings.redactor(_words(settings, intent)))
        is_phase = isinstance(intent, Plan) and intent.command.source
        title = "rankrun.spawn" if is_phase else shlex.join(redactor.arguments)
        folder = RunFolder(os.environ, title) if is_a_run else None
    recorder = RunRecorder(folder)
    if isinstance(intent, Plan):
        from rankrun.launch import launch

        report = launch(intent, recorder, forkserver=forkserver)
    else:
        from rankrun.driver.driver import drive

        report = drive(intent, recorder)
    if recorder.fault:
        say(recorder.fault)
    with sparing_the_job("the report", say):
        publish(settings, report.to_json(), to_console=speaks or not isinstance(intent, Plan))
    if path := settings["html"]:
        with sparing_the_job("the HTML page", say):
            from rankrun.runs.page import write_page  # only a launch that asks for it pays

            try:
                write_page(path, report.to_json(), recorder.status_view, title)
            except OSError as error:
                say(f"cannot write the page {path}: {error.strerror}")
    return report


def _launch(settings: Settings, words: Sequence[str], check_only: bool) -> int:
    intent = make_remote_plan(settings, words, check_only) or make_plan(settings, words, check_only)
    if settings["dry_run"]:
        for key in ("report", "html", "json"):
            settings.note_unused(key, "a dry run has no outcome")
        prepare(settings)
        click.echo(describe(intent, settings))
        return 0
    report = carry_out(settings, intent)
    # As torchrun does, for a scheduler that reads the launcher's own error file.
    if report.ending.outcome == "failed" and (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        with sparing_the_job("the error file", say):
            from rankrun.ranks.output.log_files import write_error_file

            headline, _, details = report.findings[0].message.partition("\n")
            write_error_file(path, headline, details, report.ending.exit_code)
    return report.ending.exit_code


def _words(settings: Settings, intent: "Plan | RemotePlan") -> Sequence[str]:
    if isinstance(intent, Plan):
        return (intent.command.target or "", *intent.command.arguments)
    return intent.job.words or (settings.job.script or "", *settings.job.arguments)
