"""The devices check: whether each node has the accelerators, CPUs and limits that its ranks need."""

from collections import Counter

from rankrun.checks.base import AgentContext, Check, CoordinatorContext, NodeResults, merge_node_results
from rankrun.checks.node_facts import NodeFacts
from rankrun.core.plan import Plan
from rankrun.runtimes import tpu
from rankrun.runtimes.base import NodeContext
from rankrun.runtimes.detection import ACCELERATOR_LIBRARIES, has_native_neuron
from rankrun_preflight.devices import DeviceRequest, RuntimeFacts, check_devices
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.hardware import read_limits
from rankrun_preflight.script import (
    COMMUNICATOR,
    NCCL_WORLD,
    NEURON_WORLD,
    OPENS_DEVICE,
    OWN_GPU,
    WHOLE_WORLD,
    is_proven,
)

# A script that is given one of these prints something and exits.
_HELP_ARGUMENTS = frozenset({"-h", "--help", "--version"})


class DevicesCheck(Check):
    async def run_on_node(self, node: AgentContext) -> CheckResult:
        inventory = node.facts.context.inventory
        return await node.run_blocking(
            lambda: check_devices(inventory, read_limits(), _device_request(node.plan, node.facts))
        )

    async def run_on_coordinator(self, job: CoordinatorContext, node_results: NodeResults) -> CheckResult:
        nodes_per_host = Counter(member.node.host for member in job.members)
        results = dict(node_results)
        for node, result in node_results.items():
            # If nodes share a host, the devices that one leaves idle may be another's.
            if nodes_per_host[node.host] > 1 and result.status == "warn":
                rest = [finding for finding in result.findings if finding.code != "devices-idle"]
                results[node] = CheckResult.of(result.name, rest, result.note)
        return merge_node_results(results)


def _device_request(plan: Plan, facts: NodeFacts) -> DeviceRequest:
    context = facts.context
    model = plan.preflight.memory.model
    attention = model.shape.attention if model and model.shape else None
    return DeviceRequest(
        nproc=context.nproc,
        nnodes=context.nnodes,
        runtime=runtime_facts(context),
        needs_device=_needs_device(plan, facts),
        needs_own_gpus=_needs_own_gpus(plan, facts),
        may_use_device=not context.wants_cpu,
        drives_many=context.drives_many,
        has_neuron_backend="neuron-backend" in context.traits or has_native_neuron(facts.script),
        # A wrapper program may divide the chips among the ranks in its own way.
        tpu_rank_counts=tpu.rank_counts(context) if facts.script.files else (),
        tp=facts.degrees.tp,
        heads=attention.heads if attention else None,
        kv_heads=attention.kv_heads if attention else None,
        named_device=plan.preflight.named_device,
    )


def runtime_facts(context: NodeContext) -> RuntimeFacts:
    framework = context.framework
    return RuntimeFacts(
        is_framework=framework.is_framework,
        uses_torch=framework.uses_torch,
        uses_process_groups=framework.uses_process_groups,
        uses_torch_xla=framework.uses_torch_xla,
        supports_gpus=framework.supports_gpus,
        requires_accelerator=framework.requires_accelerator,
        device_noun=framework.device_noun,
        takes_tpu_lock=framework.takes_tpu_lock(context),
        why_not_cpu=framework.why_not_cpu(context),
    )


def _needs_device(plan: Plan, facts: NodeFacts) -> bool:
    """Whether the job is certain to fail without an accelerator."""
    context, script = facts.context, facts.script
    inventory, traits = context.inventory, set(script.traits)
    # No environment variable can give torch a GPU on a host that has none.
    has_choice = not context.framework.uses_process_groups or inventory.kind != "cpu" or inventory.masked
    if context.wants_cpu or (has_choice and traits & {"picks-device", "sets-variables"}):
        return False
    if plan.command.target is None:  # `rankrun check` without a script checks the host itself
        return inventory.kind != "cpu"
    if not script.files:  # with no source to read, only --runtime tells
        return context.wants_accelerator
    if not _HELP_ARGUMENTS.isdisjoint(plan.command.arguments):
        return False
    if context.framework.uses_process_groups:
        uses_neuron = inventory.kind == "neuron" and _is_certain(facts, NEURON_WORLD)
        return _is_certain(facts, NCCL_WORLD) or uses_neuron
    is_intended = context.wants_accelerator or not ACCELERATOR_LIBRARIES.isdisjoint(script.imports)
    return is_intended and _is_certain(facts, OPENS_DEVICE)


def _needs_own_gpus(plan: Plan, facts: NodeFacts) -> bool:
    """Whether the job is certain to fail if two ranks share a GPU."""
    if plan.command.target is None:
        return True
    if "sets-network" in facts.script.traits:  # NCCL's environment variables can let ranks share one
        return False
    connects_all = _is_certain(facts, WHOLE_WORLD) and _is_certain(facts, COMMUNICATOR)
    return connects_all or _is_certain(facts, OWN_GPU)


def _is_certain(facts: NodeFacts, trait: str) -> bool:
    return is_proven(facts.script.traits, trait, has_peers=facts.context.nproc * facts.context.nnodes > 1)
