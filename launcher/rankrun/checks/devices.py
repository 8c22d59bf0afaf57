"""The devices check: whether each node has the accelerators, CPUs and limits that its ranks need.

Before a restart it reads the devices again, and looks only for hardware faults that are new.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rankrun.checks.base import (
    AgentContext,
    Check,
    CoordinatorContext,
    HostFault,
    NodeResults,
    merge_node_results,
)
from rankrun.checks.node_facts import NodeFacts
from rankrun.core.offload import run_in_thread
from rankrun.core.plan import Plan
from rankrun.protocol.messages import Notice
from rankrun.runtimes import tpu
from rankrun.runtimes.base import NodeContext
from rankrun.runtimes.detection import ACCELERATOR_LIBRARIES, has_native_neuron
from rankrun_preflight.devices import HARDWARE_FAULTS, DeviceRequest, RuntimeFacts, check_devices
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.hardware import read_limits, take_inventory
from rankrun_preflight.ranksets import finding_on, name_hosts, name_nodes
from rankrun_preflight.script import (
    COMMUNICATOR,
    NCCL_WORLD,
    NEURON_WORLD,
    OPENS_DEVICE,
    OWN_GPU,
    WHOLE_WORLD,
    is_proven,
)

NAME = "devices"
# A script that is given one of these prints something and exits.
_HELP_ARGUMENTS = frozenset({"-h", "--help", "--version"})
_REREAD_SECONDS = 10
# The findings that blame a host's hardware, and those that only suggest it. No other counts before a restart,
# when a device may still be held by a rank that has just been stopped.
_DEGRADED = frozenset({"gpu-throttled", "gpu-prohibited", "driver-mismatch"})
BROKEN = HARDWARE_FAULTS - _DEGRADED
# These blame the hardware only if the devices were there earlier, or if other hosts have them.
_MISSING = frozenset({"device-missing", "too-many-ranks"})


@dataclass(frozen=True)
class RereadDevices:
    """The reply is a `CheckResult` with the hardware faults that are new."""


class DevicesCheck(Check):
    requests = (RereadDevices,)

    def __init__(self) -> None:
        self._at_start: Sequence[Finding] = ()

    async def run_on_node(self, node: AgentContext) -> CheckResult:
        inventory = node.facts.context.inventory
        result = await node.run_blocking(
            lambda: check_devices(inventory, read_limits(), _device_request(node.plan, node.facts))
        )
        self._at_start = result.findings
        return result

    async def answer(self, request: RereadDevices, node: AgentContext) -> CheckResult:
        if node.facts.fault or node.facts.context.inventory.unread:  # the start has said so
            return CheckResult.of(NAME, ())
        try:
            inventory = await run_in_thread(lambda: take_inventory(node.plan.environment), _REREAD_SECONDS)
        except asyncio.TimeoutError:
            return CheckResult.unchecked(NAME, f"the driver gave no answer in {_REREAD_SECONDS} s")
        result = check_devices(inventory, read_limits(), _device_request(node.plan, node.facts))
        new = new_faults(result.findings, self._at_start)
        return CheckResult.of(NAME, new) if new or result.status != "unchecked" else result

    async def recheck(self, job: CoordinatorContext) -> Sequence[HostFault]:
        faults = []
        unread: dict[str, list[str]] = {}
        for member, result in (await job.ask_all(RereadDevices(), CheckResult)).items():
            if result.status == "unchecked":
                unread.setdefault(result.note, []).append(member.info.host)
            for each in result.findings:
                message = f"on {name_nodes([member.node])}: {each.message}"
                finding = finding_on([member.node], each.code, each.severity, message, each.fix)
                faults.append(HostFault(finding, [member], each.code in BROKEN or each.severity == "error"))
        for reason, hosts in unread.items():
            job.pool.broadcast(Notice(f"the devices of {name_hosts(hosts)} were not checked again: {reason}"))
        return faults

    async def run_on_coordinator(self, job: CoordinatorContext, node_results: NodeResults) -> CheckResult:
        nodes_per_host = Counter(member.node.host for member in job.members)
        results = dict(node_results)
        for node, result in node_results.items():
            # If nodes share a host, the devices that one leaves idle may be another's.
            if nodes_per_host[node.host] > 1 and result.status == "warn":
                rest = [finding for finding in result.findings if finding.code != "devices-idle"]
                results[node] = CheckResult.of(result.name, rest, result.note)
        return merge_node_results(results, always_shown=HARDWARE_FAULTS)


def new_faults(findings: Iterable[Finding], at_start: Sequence[Finding]) -> list[Finding]:
    """The hardware faults that the job did not already start with. A higher count of errors is new."""
    codes = {finding.code for finding in at_start}

    def is_new(fault: Finding) -> bool:
        return (
            fault not in at_start
            if fault.code in BROKEN or fault.severity == "error"
            else fault.code not in codes
        )

    return [each for each in findings if each.code in BROKEN | _DEGRADED | _MISSING and is_new(each)]


def hosts_with_bad_devices(findings: Iterable[Finding], host_count: int) -> set[str]:
    """The hosts whose hardware these findings blame, in a job with this many hosts."""
    errors = [finding for finding in findings if finding.severity == "error"]
    missing = {host for error in errors if error.code in _MISSING for host in error.hosts}
    broken = {host for error in errors if error.code in BROKEN | _DEGRADED for host in error.hosts}
    return broken | missing if len(missing) < host_count else broken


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
        checks_host=plan.command.target is None,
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
