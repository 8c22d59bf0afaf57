"""The rehearsal check (--rehearse): node 0 runs the script on simulated devices before the launch."""

import asyncio
import threading
from collections.abc import Sequence

from rankrun.checks.base import AgentContext, Check
from rankrun.checks.memory import forced_device
from rankrun.core.plan import RehearsalLimits
from rankrun.rehearsal.request import Request, script_source
from rankrun.rehearsal.results import RehearsalResults
from rankrun.rehearsal.runner import progress_reporter, run_rehearsal
from rankrun.runtimes import forces_cpu
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.memory import NO_DEVICE, detect_device

NAME = "rehearsal"


class RehearsalCheck(Check):
    async def run_on_node(self, node: AgentContext) -> CheckResult | None:
        if (limits := node.plan.preflight.rehearsal) is None:
            return None
        cancelled, loop = threading.Event(), asyncio.get_running_loop()

        def say_from_thread(text: str) -> None:
            loop.call_soon_threadsafe(node.say, text)

        def rehearse() -> CheckResult:
            request = _make_request(node, limits)
            if isinstance(request, str):
                return CheckResult.unchecked(NAME, request)
            return _combine(
                RehearsalResults(
                    request, run_rehearsal(request, progress_reporter(say_from_thread), cancelled)
                ).checks
            )

        try:
            return await asyncio.to_thread(rehearse)
        finally:
            cancelled.set()


def _make_request(node: AgentContext, limits: RehearsalLimits) -> Request | str:
    """Returns what to rehearse, or why this job cannot be rehearsed."""
    plan, context, world_size = node.plan, node.facts.context, node.position.run.world_size
    command = plan.command
    if command.kind == "program" or command.target is None or command.source:
        return "no Python script"
    if not context.framework.can_rehearse:
        return "only torch and JAX jobs can be rehearsed"
    if node.position.role_size != world_size or context.nproc * context.nnodes != world_size:
        return "the nodes have different roles or numbers of ranks"
    device = (
        plan.preflight.memory.device
        or forced_device(context, plan.nproc)
        or detect_device(plan.environment, plan.nproc, forces_cpu=forces_cpu(plan.environment))
    )
    if device is None:
        return NO_DEVICE
    device_count = world_size
    if context.drives_many and device.kind != "cpu":
        device_count = device.cores or world_size * (len(context.share(0)) or 1)
    return Request(
        command=command,
        environment=plan.environment,
        flags=plan.flags,
        source=script_source(command),
        device=device,
        device_name=plan.preflight.named_device or device.name,
        device_count=device_count,
        world_size=world_size,
        ranks_per_host=context.nproc,
        extra_ranks=frozenset(),
        limits=limits,
    )


def _combine(results: Sequence[CheckResult]) -> CheckResult:
    """One result from the rehearsal's own, of which the last is about memory."""
    if findings := [finding for result in results for finding in result.findings]:
        return CheckResult.of(NAME, findings)
    if unchecked := [result for result in results if result.status == "unchecked"]:
        return CheckResult.unchecked(NAME, unchecked[0].note)
    return CheckResult.of(NAME, [], results[-1].note.removeprefix("it fits, at "))
