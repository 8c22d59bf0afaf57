"""Sets up --requeue for a launch, and carries it out when the reports have been written."""

from collections.abc import Callable
from dataclasses import replace

import click

from rankrun.cli.output import say
from rankrun.config.options import Options
from rankrun.config.planning import grace_period
from rankrun.config.settings import Settings
from rankrun.core.plan import Plan
from rankrun.core.report import Report
from rankrun.driver.driver import RemotePlan
from rankrun.job.requeue import Requeuer
from rankrun.platforms import STARTERS
from rankrun.platforms.slurm_control import job_reference
from rankrun.runtimes.job_id import is_inside_rank
from rankrun_preflight.guard import guard_and_report


def make_requeuer(settings: Settings, plan: Plan | RemotePlan) -> Requeuer | None:
    """Returns None if this launch requeues nothing, and notes why."""
    if not settings.requeue:
        settings.note_unused(Options.max_requeues, "--requeue is not given")
    elif not job_reference(settings.environ):
        settings.note_unused(Options.requeue, "this is not a SLURM job")
    elif is_inside_rank(settings.environ):
        settings.note_unused(Options.requeue, "this launch is inside a rank of another")
    elif not (plan.preflight.only if isinstance(plan, Plan) else plan.job.check_only):
        starts_tasks = isinstance(plan, RemotePlan) and plan.starter is STARTERS["slurm"].load()
        endpoint = None
        if isinstance(plan, Plan) and (plan.rendezvous.elasticity or settings.spare_nodes):
            endpoint = plan.rendezvous.host, plan.rendezvous.port
        with guard_and_report("--requeue", say):
            return Requeuer(
                settings.environ, settings.max_requeues, grace_period(settings), starts_tasks, endpoint, say
            )
    return None


def finish(requeuer: Requeuer, report: Report, rewrite: Callable[[Report], None]) -> None:
    """Requeues the job if that was decided. If it fails, `rewrite` gets the corrected report."""
    with guard_and_report("--requeue", say):
        if failure := requeuer.carry_out():
            click.echo(failure.render(), err=True)
            is_requeued = failure.code != "not-requeued"
            kept = (each for each in report.remarks if is_requeued or each.code != "job-requeued")
            rewrite(replace(report, remarks=(*kept, failure)))
