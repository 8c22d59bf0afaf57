"""The facts that an agent gathers about its node before the rendezvous: script, devices and runtime."""

import asyncio
import os
import re
import socket
from dataclasses import dataclass, replace

from rankrun.checks.inspection import inspect_script
from rankrun.core.plan import ParallelDegrees, Plan
from rankrun.platforms import slurm
from rankrun.protocol.messages import NodeInfo
from rankrun.runtimes import NO_FRAMEWORK, RUNTIMES, jax
from rankrun.runtimes.base import NodeContext
from rankrun.runtimes.detection import apply_user_overrides, detect
from rankrun.runtimes.tpu import find_slice
from rankrun_preflight.guard import Guard, debug
from rankrun_preflight.hardware import Inventory, NeuronLayout, granted_gpus, take_inventory
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.script import ScriptFacts

_DEGREE = r"(?:^|[\s.-])(?:{0}[-_](?:model[-_])?parallel|{1})[-_](?:size|degree)[= ](\d{{1,6}})(?!\S)"


@dataclass(frozen=True)
class NodeFacts:
    """What is known about this node. `info` is the part that is sent to the coordinator.

    `script` is empty if it could not be inspected, and `info.script` then says why. If there is a `fault`,
    some fields hold only defaults, on which no check can rely.
    """

    script: ScriptFacts
    context: NodeContext
    degrees: ParallelDegrees
    info: NodeInfo
    fault: str = ""


async def gather_node_facts(plan: Plan, redactor: Redactor) -> NodeFacts:
    environ, command = plan.environment, plan.command
    # Each step has its own guard, so that one that breaks does not cost the ranks what the others find.
    inspecting = asyncio.create_task(inspect_script(command, environ))
    inventory, tpu_slice = Inventory(), None
    with Guard("device detection") as devices:
        inventory = await asyncio.to_thread(take_inventory, environ)
        tpu_slice = await asyncio.to_thread(find_slice, environ) if inventory.kind == "tpu" else None
    inspected = await inspecting
    script = inspected if isinstance(inspected, ScriptFacts) else ScriptFacts()
    runtime = plan.preflight.runtime or NO_FRAMEWORK
    with Guard("runtime detection") as detection:
        script = _as_launched(plan, inspected) if isinstance(inspected, ScriptFacts) else script
        runtime = plan.preflight.runtime or detect(script, command.target is not None, inventory, environ)
    context = NodeContext(runtime, *_ranks_and_hosts(plan), script.traits, environ, inventory, tpu_slice)
    context = replace(context, nproc_is_default=plan.nproc_is_default)
    degrees, layout, accelerated, why_no_probe = plan.degrees, None, False, ""
    shareable, flags, finds_its_peers = ScriptFacts(), {}, False
    with Guard("the description of this node") as rest:
        flags = {f"flag {f.name}": redactor.shown("argument", f.name, f.describe()) for f in plan.flags}
        shareable = _shareable_facts(script, redactor)
        degrees = _degrees(plan)
        layout, accelerated = _layout(context, degrees), context.wants_accelerator
        why_no_probe = _why_no_probe(plan, context)
        finds_its_peers = "jax-distributed" in script.traits and bool(jax.find_enclosing_job(context))
    internal_error = devices.note or detection.note or rest.note
    # A failed inspection is a fault too: with no script to look at, the checks would wrongly pass.
    fault = internal_error or (inspected if isinstance(inspected, str) else "")
    if isinstance(inspected, str) and not context.framework.is_framework:
        why_no_probe = inspected
    debug(f"runtime {runtime}, {inventory.count} {inventory.kind} devices, script traits {script.traits}")
    info = NodeInfo(
        host=socket.gethostname(),
        pid=os.getpid(),
        is_coordinator=False,
        node_rank=plan.rendezvous.node_rank,
        nnodes=plan.rendezvous.nnodes,
        nproc=plan.nproc,
        role=plan.role,
        local_addr=plan.rendezvous.local_addr or "",
        rendezvous_host=plan.rendezvous.host,
        join_seconds_left=plan.rendezvous.join_timeout,
        target=command.target or "",
        arguments=redactor.arguments,
        script=inspected if isinstance(inspected, str) else shareable,
        runtime=runtime,
        accelerated=accelerated,
        why_no_probe=internal_error or why_no_probe,
        layout=layout,
        flags=flags,
        hash_seed=environ.get("PYTHONHASHSEED", ""),
        job_id=plan.job_id,
        check_only=plan.preflight.only,
        skip=tuple(sorted(plan.preflight.skip)),
        strict=plan.preflight.strict,
        fail_on=tuple(sorted(plan.preflight.fail_on)),
        max_restarts=plan.supervision.max_restarts,
        watch=plan.supervision.watch,
        hang_timeout=plan.supervision.hang_timeout,
        stall_timeout=plan.supervision.stall_timeout,
        wants_status_views=plan.supervision.wants_status_views,
        min_nnodes=plan.rendezvous.elasticity.min_nodes if plan.rendezvous.elasticity else 0,
        working_nodes=plan.rendezvous.working_nodes,
        warnings=() if finds_its_peers else plan.warnings,
    )
    return NodeFacts(script, context, degrees, info, fault)


async def reinspect_script(plan: Plan, facts: NodeFacts, redactor: Redactor) -> ScriptFacts | str:
    """Reads the script again. The library versions stay as they were, since the forkserver keeps those."""
    before, now = facts.info.script, await inspect_script(plan.command, plan.environment)
    if isinstance(before, str) or isinstance(now, str):
        return before
    return _shareable_facts(replace(before, digest=now.digest, problem=now.problem), redactor)


def _ranks_and_hosts(plan: Plan) -> tuple[int, int]:
    """The number of ranks that share the visible devices, and the number of such groups in the job."""
    # A Slurm task with GPUs of its own sees them numbered from 0, so its LOCAL_RANK must start at 0 too.
    environ = plan.environment
    if plan.share and not slurm.has_own_gpus(environ, granted_gpus(environ), plan.share.local_size):
        return plan.share.local_size, plan.share.hosts
    return plan.nproc, plan.rendezvous.nodes_with_ranks


def _as_launched(plan: Plan, script: ScriptFacts) -> ScriptFacts:
    """Adjusts the traits found in the source to this launch's arguments and options."""
    traits = apply_user_overrides(script, plan.command.arguments, plan.environment).traits
    if plan.nproc > 1:  # SPMD runs one process per host, so this launch does not use it
        traits = tuple(trait for trait in traits if trait != "xla-spmd")
    if plan.preflight.runtime:
        traits += (RUNTIMES[plan.preflight.runtime].trait,)
    return replace(script, traits=traits)


def _shareable_facts(script: ScriptFacts, redactor: Redactor) -> ScriptFacts:
    """The facts without secrets, and without what only this node needs."""
    problem = script.problem and replace(script.problem, message=redactor.scrub(script.problem.message))
    return replace(script, problem=problem, files=(), packages={})


def _why_no_probe(plan: Plan, context: NodeContext) -> str:
    if reason := context.framework.why_no_probe(context):
        return reason
    if context.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") not in ("", "0"):
        return "neuron_parallel_compile only extracts graphs"
    is_single_rank = plan.nproc * plan.rendezvous.nodes_with_ranks == 1 and not plan.preflight.only
    if is_single_rank and not context.on_cpu:
        return "only one rank"
    if context.inventory.kind == "tpu" and context.wants_accelerator:
        # A probe would wait for hosts that are not part of this launch.
        if context.tpu_slice is None and context.nnodes == 1:
            return "the size of the TPU slice is unknown"
        if context.tpu_slice and len(context.tpu_slice.hosts) * context.tpu_slice.slices > context.nnodes:
            return "the TPU slice has more hosts than --nnodes"
    return ""


def _degrees(plan: Plan) -> ParallelDegrees:
    """The parallel degrees given to rankrun, or else those in the script's arguments under usual names."""
    if plan.degrees != ParallelDegrees():
        return plan.degrees
    arguments = " ".join(plan.command.arguments)
    names = (("tensor", "tp"), ("pipeline", "pp"), ("context", "cp"))
    matches = (re.search(_DEGREE.format(*pair), arguments) for pair in names)
    return ParallelDegrees(*(max(1, int(match[1])) if match else 1 for match in matches))


def _layout(context: NodeContext, degrees: ParallelDegrees) -> NeuronLayout | None:
    if not context.framework.restricts_parallel_layout or degrees == ParallelDegrees():
        return None
    world_size, inventory = context.nnodes * context.nproc, context.inventory
    return NeuronLayout(
        world_size,
        context.nproc,
        degrees.tp,
        degrees.pp,
        degrees.cp,
        inventory.family,
        inventory.logical_core_size,
    )
