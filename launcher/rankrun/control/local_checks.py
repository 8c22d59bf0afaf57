"""The checks that each agent makes on its own host."""

from collections.abc import Collection
from dataclasses import replace

from rankrun.control.survey import Survey
from rankrun.plan import Plan
from rankrun.runtimes.detection import ACCELERATOR_LIBRARIES
from rankrun_preflight.devices.check import Demand, check_devices
from rankrun_preflight.devices.limits import read_limits
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.known_issues.check import check_known_issues
from rankrun_preflight.known_issues.job import Job
from rankrun_preflight.memory import LayoutError, assess, device_found

NO_MODEL = "name the model with --model"
NO_DEVICE = "this host's accelerator cannot be read; name it with --device"


def check_locally(
    plan: Plan, survey: Survey, world_size: int, skip: Collection[str]
) -> tuple[CheckResult, ...]:
    checks = {
        "memory": lambda: _check_memory(plan, survey, world_size),
        "devices": lambda: check_devices(survey.setting.inventory, read_limits(), _demand(plan, survey)),
        "known-issues": lambda: check_known_issues(describe_job(plan, survey), plan.preflight.catalogue),
    }
    return tuple(CheckResult.attempt(name, check) for name, check in checks.items() if name not in skip)


def describe_job(plan: Plan, survey: Survey) -> Job:
    script, setting = survey.script, survey.setting
    return Job(
        packages=script.packages,
        python=script.python,
        environ=setting.environ,
        arguments=plan.command.arguments,
        imports=script.imports,
        sources=script.files,
        runtime=setting.runtime,
        device=setting.inventory.kind,
        family=setting.inventory.family,
        nnodes=setting.nnodes,
        nproc=setting.nproc,
        tp=survey.degrees.tp,
    )


def _demand(plan: Plan, survey: Survey) -> Demand:
    setting = survey.setting
    shape = plan.preflight.memory.model.shape if plan.preflight.memory else None
    return Demand(
        nproc=setting.nproc,
        nnodes=setting.nnodes,
        runtime=setting.runtime,
        needs_device=_needs_device(plan, survey),
        may_use_device=not setting.wants_cpu,
        drives_many=setting.drives_many,
        tp=survey.degrees.tp,
        heads=shape.heads if shape else None,
        kv_heads=shape.kv_heads if shape else None,
        named_device=plan.preflight.named_device,
    )


def _needs_device(plan: Plan, survey: Survey) -> bool:
    setting, traits = survey.setting, set(survey.script.traits)
    if setting.wants_cpu or "picks-device" in traits:
        return False
    if plan.command.target is None:  # the question is about the host
        return setting.inventory.kind != "cpu"
    if setting.runtime != "torch":
        return setting.wants_accelerator or not ACCELERATOR_LIBRARIES.isdisjoint(survey.script.imports)
    if "gloo" in traits:
        return False
    insists = (
        "nccl-outright" in traits and "looks-for-gpu" not in traits and setting.nproc * setting.nnodes > 1
    )
    return setting.wants_accelerator or insists


def _check_memory(plan: Plan, survey: Survey, ranks: int) -> CheckResult:
    if (request := plan.preflight.memory) is None:
        return CheckResult.unchecked("memory", NO_MODEL)
    setting = survey.setting
    if (device := request.device or device_found(plan.environment, plan.nproc)) is None:
        return CheckResult.unchecked("memory", NO_DEVICE)
    cores_each = len(setting.share(0)) if setting.drives_many and device.kind != "cpu" else 1
    if not cores_each and request.world_size is None:
        return CheckResult.unchecked("memory", "each process may drive many cores; give --world-size")
    training = replace(request.training, world_size=request.world_size or ranks * cores_each)
    try:
        result = assess(request.model, training, device).check()
    except LayoutError as error:
        fix = "correct the parallel degrees, or give --world-size."
        return CheckResult.of("memory", [Finding("layout-impossible", "error", str(error), fix)])
    # JAX and SPMD shard by annotation, which leaves no sign that could be relied on.
    may_shard = "saves-memory" in survey.script.traits or (setting.drives_many and not request.world_size)
    if result.status == "fail" and may_shard and training.zero is None:
        doubt = "\nGoing on, since the script may shard or freeze weights; give --zero to be sure."
        findings = (replace(f, severity="warning", message=f.message + doubt) for f in result.findings)
        return CheckResult.of("memory", findings, result.note)
    return result
