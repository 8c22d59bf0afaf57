"""The checks of a node that is not a member yet: one that joins an elastic job, or a spare."""

import asyncio
from dataclasses import replace

from rankrun.checks.preflight import Preflight
from rankrun.core.plan import Plan
from rankrun.core.report import JobEnded, JobResult, Report, RunInfo
from rankrun.job.membership import differing_flags, node_positions
from rankrun.protocol.pool import AgentPool, Member
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import Node

# The number of members that the node is compared with.
_REFERENCE_NODES = 3
# This is longer than the slowest probe. It keeps a suspended launcher from blocking the nodes behind it.
_ADMISSION_SECONDS = 600


async def check_admission(plan: Plan, pool: AgentPool, node: Member, run: RunInfo, grows: bool) -> Report:
    """Runs the preflight on the node and a few members, whose ranks notice nothing.

    The job `grows` by the node, or else keeps its size. Raises `JobEnded` if one of those nodes is lost.
    """
    try:
        return await asyncio.wait_for(_run_checks(plan, pool, node, run, grows), _ADMISSION_SECONDS)
    except asyncio.TimeoutError:
        message = f"{node.info.host} did not finish its checks within {_ADMISSION_SECONDS} s"
        return Report(JobResult.host_lost(Finding("host-lost", "error", message)), ())


async def _run_checks(plan: Plan, pool: AgentPool, node: Member, run: RunInfo, grows: bool) -> Report:
    members, nproc = pool.members, node.info.nproc
    node.node = Node(node.info.host, run.nnodes, run.world_size, nproc)
    present = (member for member in members if not member.lost)
    references = sorted(present, key=lambda member: member.info.role != node.info.role)[:_REFERENCE_NODES]
    if findings := differing_flags([*references, node]):
        return Report(JobResult.refused(findings), ())
    if grows:
        run = replace(run, world_size=run.world_size + nproc, nnodes=run.nnodes + 1)
    position = node_positions([*members, node], run)[node]
    with pool.subset([*references, node]) as subset:
        preflight = Preflight(plan, subset, options_of=[*members, node])
        try:
            await preflight.run({node: position}, "admission")
        except JobEnded as ended:
            if ended.ending.outcome != "refused":
                raise
            return Report(ended.ending, preflight.results)
    return Report(JobResult("ok", 0), preflight.results)
