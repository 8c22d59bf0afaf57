"""`rankrun run`, the default command.

Importing the framework in the forkserver is the slowest part of a launch. So this module starts the
forkserver first, and imports most of rankrun while that is under way.
"""

import os
import shlex
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from rankrun.checks import CHECKS, enabled_checks
from rankrun.cli.output import prepare_output, say, write_report
from rankrun.config.jobfile import RECEIVER_OPTIONS
from rankrun.config.options import Options, RawOptions
from rankrun.config.placement import size_warnings
from rankrun.config.planning import make_plan
from rankrun.config.remote import make_remote_plan
from rankrun.config.settings import Settings
from rankrun.core.plan import Plan
from rankrun.core.report import Report
from rankrun.ranks.forkserver import Forkserver
from rankrun_preflight.guard import guard_and_report, use_redactor
from rankrun_preflight.ranksets import format_ranks, name_hosts
from rankrun_preflight.redaction import Redactor, mask

if TYPE_CHECKING:
    from rankrun.driver.driver import RemotePlan
    from rankrun.ranks.output.reporter import Reporter
    from rankrun.runs.recorder import Receiver, RunRecorder


def run(raw: RawOptions, words: Sequence[str]) -> int:
    return plan_and_execute(Settings(raw, os.environ), words, check_only=False)


def plan_and_execute(settings: Settings, words: Sequence[str], check_only: bool) -> int:
    plan = make_remote_plan(settings, words, check_only) or make_plan(settings, words, check_only)
    return carry_out(settings, plan)


def carry_out(settings: Settings, plan: "Plan | RemotePlan") -> int:
    """Runs the job, or describes it for `--dry-run`, and returns the exit code."""
    if settings.dry_run:
        for option in (Options.report, Options.html, Options.json):
            settings.note_unused(option, "a dry run has no outcome")
        prepare_output(settings)
        click.echo(_describe(plan, settings))
        return 0
    report = execute(settings, plan)
    if not _is_reported(plan):
        write_error_file(report)
    return report.ending.exit_code


def write_error_file(report: Report) -> None:
    """Like torchrun, writes the launcher's own error file, which a scheduler may read."""
    if report.ending.outcome == "failed" and (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        with guard_and_report("the error file", say):
            from rankrun.ranks.output import log_files

            headline, _, details = report.findings[0].message.partition("\n")
            log_files.write_error_file(path, headline, details, report.ending.exit_code)


def _is_reported(plan: "Plan | RemotePlan") -> bool:
    """Whether a launch that was taken over from a wrapped command has written the reports."""
    return isinstance(plan, Plan) and plan.wrapped is not None and plan.wrapped.is_reported


def execute(
    settings: Settings,
    plan: "Plan | RemotePlan",
    reporter: "Reporter | None" = None,
    receivers: "Sequence[Receiver]" = (),
) -> Report:
    """Runs the job on this node, or drives it on other hosts, and writes the reports that were asked for."""
    requeuer = None
    is_wrapped = isinstance(plan, Plan) and plan.wrapped is not None  # then only a nested launcher requeues
    if settings.is_set(Options.requeue, Options.max_requeues) and not is_wrapped:
        from rankrun.cli import requeue

        requeuer = requeue.make_requeuer(settings, plan)
    if isinstance(plan, Plan):
        forkserver = Forkserver(plan)
        from rankrun.launch import launch

        recorder, title = _begin(settings, plan, receivers, prints_notes=plan.prints_messages)
        report = launch(plan, recorder, reporter, forkserver, requeuer)
        if not _is_reported(plan):
            _finish(settings, report, recorder, title, to_console=plan.prints_messages)
    else:
        from rankrun.driver.driver import drive

        recorder, title = _begin(settings, plan, receivers, prints_notes=False)
        report = drive(plan, recorder, requeuer)
        _finish(settings, report, recorder, title, to_console=True)
    if settings.is_set(*RECEIVER_OPTIONS):
        _wait_for_receivers(settings, recorder)
    if requeuer:
        requeue.finish(requeuer, report, lambda new: _correct(settings, new, recorder, title))
    return report


def _correct(settings: Settings, report: Report, recorder: "RunRecorder", title: str) -> None:
    """Whoever was told that the job is requeued must hear that it is not."""
    _finish(settings, report, recorder, title, to_console=False)
    recorder.end_again(report)
    _wait_for_receivers(settings, recorder)


def _begin(
    settings: Settings, plan: "Plan | RemotePlan", given: "Sequence[Receiver]", prints_notes: bool
) -> "tuple[RunRecorder, str]":
    """Returns the run's recorder, and its title: the command line with its secrets masked."""
    from rankrun.runs.directory import RunDirectory
    from rankrun.runs.recorder import RunRecorder

    if not prints_notes:  # the launcher that reports for the job has the same notes
        settings.notes.clear()
    asked_for = [option for option in RECEIVER_OPTIONS if settings.value_of(option)]  # rejects a bad value
    if isinstance(plan, Plan):
        words = (plan.command.target or "", *plan.command.arguments)
        check_only, is_spawn = plan.preflight.only, bool(plan.command.source)
    else:
        words = plan.job.words or (settings.job.script or "", *settings.job.arguments)
        check_only, is_spawn = plan.job.check_only, False
    if check_only and (prints_notes or not isinstance(plan, Plan)):
        for option in asked_for:
            settings.note_unused(option, "rankrun check starts no job")
    prepare_output(settings)
    title, directory, receivers = "", None, []
    with guard_and_report("the run directory", say):
        use_redactor(redactor := settings.redactor(words))
        title = "rankrun.spawn" if is_spawn else shlex.join(redactor.arguments)
        if not check_only:
            directory = RunDirectory(os.environ, title)
    if asked_for and not check_only:
        with guard_and_report("the setting up of the alerts", say):
            receivers = _receivers(settings, words, is_spawn)
    return RunRecorder(directory, [*receivers, *given]), title


def _receivers(settings: Settings, words: Sequence[str], is_spawn: bool) -> "list[Receiver]":
    from rankrun.alerts.events import JobName
    from rankrun.alerts.receivers import make_receivers
    from rankrun.runs.layout import SlurmJobId

    # The command's own error messages may repeat the secrets in it.
    redactor = settings.redactor([*words, settings.on_event or ""])
    script = "rankrun.spawn" if is_spawn else redactor.arguments[0]
    job = JobName(script, SlurmJobId.of(settings.environ))
    return make_receivers(job, redactor.scrub, settings.on_event, settings.webhook, settings.metrics_file)


def _wait_for_receivers(settings: Settings, recorder: "RunRecorder") -> None:
    """The wait is short and the exit code is decided, so a signal must change neither."""
    for name in {*settings.signals_to_handle, "SIGINT", "SIGUSR1", "SIGUSR2"} - {"SIGTERM"}:
        signal.signal(signal.Signals[name], lambda *_: None)
    for note in recorder.close():
        say(note)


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


def _describe(plan: "Plan | RemotePlan", settings: Settings) -> str:
    """The text that `--dry-run` prints."""
    if isinstance(plan, Plan):
        rows, warnings = _local_rows(plan, settings), list(plan.warnings)
    else:
        rows, warnings = _remote_rows(plan, settings), size_warnings(settings, len(plan.remote_hosts.hosts))
    rows += _recovery_rows(settings)
    rows += [("warning", f"{each.message}; {each.fix}") for each in warnings]
    return "\n".join(f"{label:12}{text}" for label, text in rows)


def _recovery_rows(settings: Settings) -> list[tuple[str, str]]:
    limits = {"a hang": settings.hang_timeout, "a stall": settings.stall_timeout}
    timeouts = [
        f"{limit} for {what}" if isinstance(limit, str) else f"{limit:g} s for {what}"
        for what, limit in limits.items()
        if limit and not settings.no_watch
    ]
    rows = [
        ("timeouts", ", ".join(timeouts)),
        ("requeues", settings.requeue and f"at most {settings.max_requeues}, if this is a SLURM batch job"),
        ("on event", settings.on_event and Redactor(settings.environ).scrub_value(settings.on_event)),
        ("webhook", settings.webhook and mask(settings.webhook)),
        ("metrics", settings.metrics_file),
    ]
    return [(label, text) for label, text in rows if text]


def _spare_rows(settings: Settings) -> list[tuple[str, str]]:
    return [("spares", f"{settings.spare_nodes} of these nodes")] if settings.spare_nodes else []


def _local_rows(plan: Plan, settings: Settings) -> list[tuple[str, str]]:
    rendezvous, environ = plan.rendezvous, settings.environ
    redactor = settings.redactor(plan.command.argv(0))
    shown = redactor.shown
    nodes = "1" if rendezvous.nnodes == 1 else f"{rendezvous.nnodes}, rendezvous at {rendezvous.endpoint}"
    if rendezvous.elasticity:
        nodes = f"{rendezvous.elasticity.min_nodes} to {nodes}"
    if rendezvous.nnodes > 1 and rendezvous.node_rank is not None:
        nodes += f"; this is node {rendezvous.node_rank}"
    added = {name: value for name, value in plan.environment.items() if environ.get(name) != value}
    ranks, checks = str(plan.nproc), [spec.name for spec in enabled_checks(plan)]
    if plan.wrapped:
        nodes = ranks = "as the command decides"
        checks = [name for name in CHECKS if name not in plan.wrapped.skip]
    return [
        ("command", shlex.join(redactor.arguments) if plan.command.target else "none"),
        ("nodes", nodes),
        *_spare_rows(settings),
        ("ranks here", ranks),
        ("checks", ", ".join(checks) or "none"),
        ("restarts", str(plan.supervision.max_restarts)),
        *(("flag", f"{flag.name} = {shown('argument', flag.name, flag.describe())}") for flag in plan.flags),
        *(("variable", f"{name}={shown('variable', name, value)}") for name, value in sorted(added.items())),
        *(("cpus", f"local rank {local}: {format_ranks(cpus)}") for local, cpus in enumerate(plan.cpus)),
        *([("logs", plan.output.log_dir)] if plan.output.log_dir else []),
    ]


def _remote_rows(remote_plan: "RemotePlan", settings: Settings) -> list[tuple[str, str]]:
    remote_hosts, job = remote_plan.remote_hosts, remote_plan.job
    names = [host.name for host in remote_hosts.hosts if host.name]
    nodes = str(len(remote_hosts.hosts))
    if names:
        nodes += f": {name_hosts(names)}"
    return [
        ("command", shlex.join(settings.redactor(job.words).arguments) or "from the job file"),
        ("platform", remote_hosts.platform),
        ("nodes", nodes),
        *_spare_rows(settings),
        ("started by", shlex.join(remote_hosts.transports[0].argv).partition("'")[0].strip() + " ..."),
        ("forwarded", ", ".join(sorted(job.environment)) or "nothing more"),
        ("restarts", str(settings.max_restarts)),
    ]
