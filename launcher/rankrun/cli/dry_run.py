"""`--dry-run`: describes a plan without starting anything."""

import shlex
from typing import TYPE_CHECKING

from rankrun.checks import enabled_checks
from rankrun.config.placement import size_warnings
from rankrun.config.settings import Settings
from rankrun.core.plan import Plan
from rankrun_preflight.ranksets import format_ranks, name_hosts

if TYPE_CHECKING:
    from rankrun.driver.driver import RemotePlan


def describe(plan: "Plan | RemotePlan", settings: Settings) -> str:
    if isinstance(plan, Plan):
        rows, warnings = _local_rows(plan, settings), list(plan.warnings)
    else:
        rows, warnings = _remote_rows(plan, settings), size_warnings(settings, len(plan.remote_hosts.hosts))
    rows += [("warning", f"{each.message}; {each.fix}") for each in warnings]
    return "\n".join(f"{label:12}{text}" for label, text in rows)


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
    return [
        ("command", shlex.join(redactor.arguments) if plan.command.target else "none"),
        ("nodes", nodes),
        ("ranks here", str(plan.nproc)),
        ("checks", ", ".join(spec.name for spec in enabled_checks(plan)) or "none"),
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
        ("started by", shlex.join(remote_hosts.transports[0].argv).partition("'")[0].strip() + " ..."),
        ("forwarded", ", ".join(sorted(job.environment)) or "nothing more"),
    ]
