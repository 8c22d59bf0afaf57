"""The known-issues check, and the comparison of a failed run with the last good one."""

import asyncio
import os
from dataclasses import replace

from rankrun.checks.base import AgentContext, Check
from rankrun.checks.node_facts import NodeFacts
from rankrun.core.offload import run_in_thread
from rankrun.core.plan import Plan
from rankrun.core.progress import Rhythm
from rankrun.core.report import Report
from rankrun.runs import last_good
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.guard import debug
from rankrun_preflight.known_issues import Job, check_known_issues

NAME = "known-issues"
_LOAD_SECONDS = 1.0


class KnownIssuesCheck(Check):
    async def run_on_node(self, node: AgentContext) -> CheckResult:
        catalogue = node.plan.preflight.catalogue
        return await node.run_blocking(
            lambda: check_known_issues(_describe_job(node.plan, node.facts), catalogue)
        )


def compare_with_last_good(plan: Plan, facts: NodeFacts, report: Report) -> Report:
    """Records a run that succeeded. To one that failed for no clear reason, adds what has changed since."""
    if NAME in plan.preflight.skip or plan.command.source or facts.fault:
        return report
    key = _job_key(plan)
    flags = {flag.name: flag.describe() for flag in plan.flags}
    snapshot = last_good.take_snapshot(_describe_job(plan, facts), flags, facts.script.digest)
    if report.ending.outcome == "ok" and report.run and not plan.preflight.only:
        last_good.remember(key, snapshot, report.run.id, os.environ, report.rhythm)
        return report
    if not _has_unclear_cause(report) or "changed-since-last-good" in plan.preflight.skip:
        return report
    changes = last_good.changes_since_last_good(key, snapshot, os.environ)
    return replace(report, remarks=(*report.remarks, changes)) if changes else report


async def last_good_rhythm(plan: Plan) -> Rhythm | None:
    """Returns the rhythm of this job's last good run, unless the storage that holds it hangs."""
    if plan.command.source or plan.preflight.only or not plan.supervision.watch:
        return None
    try:
        return await run_in_thread(lambda: last_good.load_rhythm(_job_key(plan), os.environ), _LOAD_SECONDS)
    except asyncio.TimeoutError:
        debug("the record of the last good run could not be read in time")
        return None


def _job_key(plan: Plan) -> str:
    return f"{plan.command.identity} {plan.role}"


def _has_unclear_cause(report: Report) -> bool:
    if report.ending.outcome == "failed":
        return True
    symptoms = ("collective-", "hang-") if report.ending.outcome == "refused" else ("hang-", "job-stalled")
    return bool(report.findings) and report.findings[0].code.startswith(symptoms)


def _describe_job(plan: Plan, facts: NodeFacts) -> Job:
    script, context = facts.script, facts.context
    return Job(
        packages=script.packages,
        python=script.python,
        environ=context.environ,
        explicit_variables=plan.explicit_variables,
        arguments=plan.command.arguments,
        imports=script.imports,
        sources=script.files,
        runtime=context.runtime,
        device=context.inventory.kind,
        family=context.inventory.family,
        nnodes=context.nnodes,
        nproc=context.nproc,
        tp=facts.degrees.tp,
        parses_xla_flags_as_given=context.framework.parses_xla_flags_as_given,
    )
