"""A rehearsal as a check of a launch, made on node 0."""

import asyncio
import threading
from collections.abc import Callable, Sequence

from rankrun.checks.node_facts import NodeFacts
from rankrun.core.plan import REHEARSAL, Limits, Plan
from rankrun.rehearsal.request import Request, source_of
from rankrun.rehearsal.results import Review
from rankrun.rehearsal.runner import perform, told_to
from rankrun.runtimes.environment import NodePosition
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.memory.device import device_found, device_named
from rankrun_preflight.memory.request import NO_DEVICE


async def check_by_rehearsal(
    plan: Plan, node_facts: NodeFacts, place: NodePosition, limits: Limits, say: Callable[[str], None]
) -> CheckResult:
    cancelled, loop = threading.Event(), asyncio.get_running_loop()

    def say_from_the_thread(text: str) -> None:
        loop.call_soon_threadsafe(say, text)

    def check() -> CheckResult:
        request = _request(plan, node_facts, place, limits)
        if isinstance(request, str):
            return CheckResult.unchecked(REHEARSAL, request)
        return _as_one(Review(request, perform(request, told_to(say_from_the_thread), cancelled)).checks)

    try:
        return await asyncio.to_thread(CheckResult.attempt, REHEARSAL, check)
    finally:
        cancelled.set()


def _request(plan: Plan, node_facts: NodeFacts, place: NodePosition, limits: Limits) -> Request | str:
    """Or why this job cannot be rehearsed."""
    command, setting, ranks = plan.command, node_facts.setting, place.run.world_size
    if command.kind == "program" or command.target is None or command.source:
        return "there is no Python script"
    if setting.runtime not in ("torch", "jax"):
        return "only torch and JAX jobs can be rehearsed"
    if place.role_size != ranks or setting.nproc * setting.nnodes != ranks:
        return "the nodes have different roles or numbers of ranks"
    device = plan.preflight.memory.device
    if device is None and setting.runtime == "jax" and setting.wants_cpu:
        device = device_named("cpu", plan.nproc)
    if (device := device or device_found(plan.environment, plan.nproc)) is None:
        return NO_DEVICE
    drives = setting.drives_many and device.kind != "cpu"
    cores = device.cores or ranks * (len(setting.share(0)) or 1) if drives else ranks
    return Request(
        command=command,
        environment=plan.environment,
        flags=plan.flags,
        source=source_of(command),
        device=device,
        device_name=plan.preflight.named_device or device.name,
        cores=cores,
        world_size=ranks,
        ranks_per_host=setting.nproc,
        also=frozenset(),
        limits=limits,
    )


def _as_one(results: Sequence[CheckResult]) -> CheckResult:
    if findings := [finding for result in results for finding in result.findings]:
        return CheckResult.of(REHEARSAL, findings)
    if unchecked := [result for result in results if result.status == "unchecked"]:
        return CheckResult.unchecked(REHEARSAL, unchecked[0].note)
    return CheckResult.of(REHEARSAL, [], results[-1].note.removeprefix("it fits, at "))
