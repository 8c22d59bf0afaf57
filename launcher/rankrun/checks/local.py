"""The checks that each agent makes on its own host."""

from collections.abc import Collection

from rankrun.checks.memory import check_memory
from rankrun.checks.node_facts import NodeFacts
from rankrun.core.plan import Plan
from rankrun.runtimes import tpu
from rankrun.runtimes.detection import ACCELERATOR_LIBRARIES, has_native_neuron
from rankrun_preflight.devices.check import Demand, check_devices
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.hardware.limits import read_limits
from rankrun_preflight.known_issues.check import check_known_issues
from rankrun_preflight.known_issues.facts import Job
from rankrun_preflight.script.traits import (
    COMMUNICATOR,
    NCCL_WORLD,
    NEURON_WORLD,
    OPENS_DEVICE,
    OWN_GPU,
    WHOLE_WORLD,
    surely,
)

# A script that is given one of these prints something and exits.
_ONLY_ASKS = frozenset({"-h", "--help", "--version"})


def check_locally(
    plan: Plan, node_facts: NodeFacts, world_size: int, skip: Collection[str]
) -> tuple[CheckResult, ...]:
    checks = {
        "memory": lambda: check_memory(plan, node_facts, world_size),
        "devices": lambda: check_devices(
            node_facts.setting.inventory, read_limits(), _demand(plan, node_facts)
        ),
        "known-issues": lambda: check_known_issues(describe_job(plan, node_facts), plan.preflight.catalogue),
    }
    return tuple(CheckResult.attempt(name, check) for name, check in checks.items() if name not in skip)


def describe_job(plan: Plan, node_facts: NodeFacts) -> Job:
    script, setting = node_facts.script, node_facts.setting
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
        tp=node_facts.degrees.tp,
    )


def _demand(plan: Plan, node_facts: NodeFacts) -> Demand:
    setting = node_facts.setting
    model = plan.preflight.memory.model
    attention = model.shape.attention if model and model.shape else None
    return Demand(
        nproc=setting.nproc,
        nnodes=setting.nnodes,
        runtime=setting.runtime,
        needs_device=_needs_device(plan, node_facts),
        needs_own_gpus=_needs_own_gpus(plan, node_facts),
        may_use_device=not setting.wants_cpu,
        drives_many=setting.drives_many,
        has_neuron_backend="neuron-backend" in setting.traits or has_native_neuron(node_facts.script),
        tpu_rank_counts=tpu.rank_counts(setting)
        if node_facts.script.files
        else (),  # a wrapper may divide it
        tp=node_facts.degrees.tp,
        heads=attention.heads if attention else None,
        kv_heads=attention.kv_heads if attention else None,
        named_device=plan.preflight.named_device,
    )


def _needs_device(plan: Plan, node_facts: NodeFacts) -> bool:
    setting, script = node_facts.setting, node_facts.script
    inventory, traits = setting.inventory, set(script.traits)
    # No variable can give torch a GPU on a host that has none.
    has_choice = setting.runtime != "torch" or inventory.kind != "cpu" or inventory.masked
    if setting.wants_cpu or (has_choice and traits & {"picks-device", "sets-variables"}):
        return False
    if plan.command.target is None:  # the question is about the host
        return inventory.kind != "cpu"
    if not script.files:  # there is only the user's word, in --runtime
        return setting.wants_accelerator
    if not _ONLY_ASKS.isdisjoint(plan.command.arguments):
        return False
    if setting.runtime == "torch":
        return _surely(node_facts, NCCL_WORLD) or (
            inventory.kind == "neuron" and _surely(node_facts, NEURON_WORLD)
        )
    is_meant = setting.wants_accelerator or not ACCELERATOR_LIBRARIES.isdisjoint(script.imports)
    return is_meant and _surely(node_facts, OPENS_DEVICE)


def _needs_own_gpus(plan: Plan, node_facts: NodeFacts) -> bool:
    """NCCL's own variables can let ranks share one."""
    is_about_the_host = plan.command.target is None
    connects_all = _surely(node_facts, WHOLE_WORLD) and _surely(node_facts, COMMUNICATOR)
    needs_them = connects_all or _surely(node_facts, OWN_GPU)
    return is_about_the_host or (needs_them and "sets-network" not in node_facts.script.traits)


def _surely(node_facts: NodeFacts, fact: str) -> bool:
    return surely(
        node_facts.script.traits, fact, has_peers=node_facts.setting.nproc * node_facts.setting.nnodes > 1
    )
