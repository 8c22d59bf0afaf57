"""The memory check: whether the model fits this node's devices at the job's world size."""

from dataclasses import replace
from typing import TYPE_CHECKING

from rankrun.checks.base import AgentContext, Check
from rankrun.checks.node_facts import NodeFacts
from rankrun.core.plan import Plan
from rankrun.runtimes import forces_cpu
from rankrun.runtimes.base import NodeContext
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.memory import CannotEstimateError, MemoryRequest, ScriptContext, read_settings

if TYPE_CHECKING:
    from rankrun_preflight.memory import Device

NAME = "memory"


class MemoryCheck(Check):
    async def run_on_node(self, node: AgentContext) -> CheckResult:
        world_size = node.position.run.world_size
        return await node.run_blocking(lambda: _check_memory(node.plan, node.facts, world_size))


def _check_memory(plan: Plan, facts: NodeFacts, world_size: int) -> CheckResult:
    request, script = plan.preflight.memory, _script_context(plan, facts, world_size)
    warnings: list[Finding] = []
    if request.settings_files and script.target:
        from rankrun_preflight.memory import SETTINGS_NOT_APPLIED, without_unapplied_files

        if SETTINGS_NOT_APPLIED not in plan.preflight.skip:
            request, warnings = without_unapplied_files(request, script)
    try:
        result = _estimate(request, script, facts.context, plan.nproc)
    except CannotEstimateError as reason:
        result = CheckResult.unchecked(NAME, str(reason))
    return result.with_findings([*warnings, *result.findings]) if warnings else result


def _script_context(plan: Plan, facts: NodeFacts, world_size: int) -> ScriptContext:
    device, context = plan.preflight.memory.device, facts.context
    on_cpu = device.kind == "cpu" if device else context.on_cpu
    devices_per_rank = len(context.share(0)) if context.drives_many and not on_cpu else 1
    return ScriptContext(
        plan.command.target,
        plan.command.arguments,
        plan.environment,
        frozenset(facts.script.traits),
        world_size * devices_per_rank,
        context.drives_many,
        forces_cpu=forces_cpu(plan.environment),
    )


def _estimate(request: MemoryRequest, script: ScriptContext, context: NodeContext, nproc: int) -> CheckResult:
    settings = read_settings(request, script)
    is_gloo_job = context.framework.uses_process_groups and context.wants_cpu
    if is_gloo_job and not request.device and context.inventory.kind != "cpu":
        return CheckResult.unchecked(NAME, "a gloo job might not use the accelerator; pass --device")
    if not (script.device_count or "world_size" in request.given):
        return CheckResult.unchecked(NAME, "the number of devices is unknown; pass --world-size")
    # These are slow to import, and a launch that names no model never gets here.
    from rankrun_preflight.memory import LayoutError, assess_request

    request = replace(request, device=request.device or forced_device(context, nproc))
    try:
        return assess_request(request, script, settings, nproc).check()
    except LayoutError as error:
        fix = "correct the parallel degrees, or pass --world-size."
        return CheckResult.of(NAME, [Finding("layout-impossible", "error", str(error), fix)])


def forced_device(context: NodeContext, nproc: int) -> "Device | None":
    """A rank's share of the host's RAM, if an environment variable keeps a JAX or SPMD job on the CPU.

    Only the job's own framework is asked, since a torch job may set JAX_PLATFORMS to keep JAX off its GPU.
    """
    from rankrun_preflight.memory import device_named

    if context.drives_many and context.framework.forces_cpu(context.environ):
        return device_named("cpu", nproc)
    return None
