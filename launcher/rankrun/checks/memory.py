"""The memory check at a launch, with this host's device and the job's ranks."""

from rankrun.checks.node_facts import NodeFacts
from rankrun.core.plan import Plan
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.memory.request import Script, UnanswerableError, read_settings

CHECK = "memory"


def check_memory(plan: Plan, node_facts: NodeFacts, ranks: int) -> CheckResult:
    request, setting, command = plan.preflight.memory, node_facts.setting, plan.command
    seems_on_cpu = setting.wants_cpu or setting.inventory.kind == "cpu"
    on_cpu = request.device.kind == "cpu" if request.device else seems_on_cpu
    cores = ranks * (len(setting.share(0)) if setting.drives_many and not on_cpu else 1)
    traits = frozenset(node_facts.script.traits)
    script = Script(command.target, command.arguments, plan.environment, traits, cores, setting.drives_many)
    try:
        reading = read_settings(request, script)
    except UnanswerableError as reason:
        return CheckResult.unchecked(CHECK, str(reason))
    if on_cpu and not request.device and setting.runtime == "torch" and setting.inventory.kind != "cpu":
        return CheckResult.unchecked(CHECK, "a job on gloo may or may not use the accelerator; give --device")
    if not (cores or "world_size" in request.given):
        return CheckResult.unchecked(CHECK, "each process may drive many cores; give --world-size")
    from rankrun_preflight.memory.answer import answer  # a launch with no model pays for none of this
    from rankrun_preflight.memory.layout import LayoutError

    try:
        return answer(request, script, reading, plan.nproc).check()
    except UnanswerableError as reason:
        return CheckResult.unchecked(CHECK, str(reason))
    except LayoutError as error:
        fix = "correct the parallel degrees, or give --world-size."
        return CheckResult.of(CHECK, [Finding("layout-impossible", "error", str(error), fix)])
