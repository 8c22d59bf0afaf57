"""The memory check: whether the model fits this node's devices at the job's world size."""

from rankrun.checks.base import AgentContext, Check
from rankrun.checks.node_facts import NodeFacts
from rankrun.core.plan import Plan
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.memory import CannotEstimateError, ScriptContext, read_settings

NAME = "memory"


class MemoryCheck(Check):
    async def run_on_node(self, node: AgentContext) -> CheckResult:
        world_size = node.position.run.world_size
        try:
            return await node.run_blocking(lambda: _check_memory(node.plan, node.facts, world_size))
        except CannotEstimateError as reason:
            return CheckResult.unchecked(NAME, str(reason))


def _check_memory(plan: Plan, facts: NodeFacts, world_size: int) -> CheckResult:
    request, context, command = plan.preflight.memory, facts.context, plan.command
    seems_on_cpu = context.wants_cpu or context.inventory.kind == "cpu"
    on_cpu = request.device.kind == "cpu" if request.device else seems_on_cpu
    devices_per_rank = len(context.share(0)) if context.drives_many and not on_cpu else 1
    devices = world_size * devices_per_rank
    traits = frozenset(facts.script.traits)
    script = ScriptContext(
        command.target, command.arguments, plan.environment, traits, devices, context.drives_many
    )
    settings = read_settings(request, script)
    if on_cpu and not request.device and context.runtime == "torch" and context.inventory.kind != "cpu":
        return CheckResult.unchecked(NAME, "a gloo job might not use the accelerator; pass --device")
    if not (devices or "world_size" in request.given):
        return CheckResult.unchecked(NAME, "the number of devices is unknown; pass --world-size")
    # These are slow to import, and a launch that names no model never gets here.
    from rankrun_preflight.memory import LayoutError, assess_request

    try:
        return assess_request(request, script, settings, plan.nproc).check()
    except LayoutError as error:
        fix = "correct the parallel degrees, or pass --world-size."
        return CheckResult.of(NAME, [Finding("layout-impossible", "error", str(error), fix)])
