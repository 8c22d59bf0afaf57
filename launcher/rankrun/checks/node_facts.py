"""What an agent finds out on its own host before it joins the job, and what it tells the coordinator."""

import asyncio
import os
import re
import socket
from dataclasses import dataclass, replace

from rankrun.checks.inspection import inspect
from rankrun.core.plan import Degrees, Plan
from rankrun.platforms import slurm
from rankrun.protocol.messages import NodeInfo
from rankrun.runtimes import RUNTIMES, jax
from rankrun.runtimes.detection import detect, with_users_word
from rankrun.runtimes.setting import NodeContext
from rankrun.runtimes.tpu_slice import find_slice
from rankrun_preflight.guard import Guard, debug
from rankrun_preflight.hardware.facts import granted_gpus
from rankrun_preflight.hardware.inventory import Inventory, take_inventory
from rankrun_preflight.hardware.neuron_specs import Layout
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.script.facts import ScriptFacts

_DEGREE = r"(?:^|[\s.-])(?:{0}[-_](?:model[-_])?parallel|{1})[-_](?:size|degree)[= ](\d{{1,6}})(?!\S)"


@dataclass(frozen=True)
class NodeFacts:
    """`script` is empty where the `arrival` gives a reason instead.

    With a `fault`, part of it is only a default, on which no check can rest.
    """

    script: ScriptFacts
    setting: NodeContext
    degrees: Degrees
    arrival: NodeInfo
    fault: str = ""


async def node_facts(plan: Plan, redactor: Redactor) -> NodeFacts:
    environ, command = plan.environment, plan.command
    # Each part has its own guard, so that the ranks still get what the others find.
    inspecting = asyncio.create_task(inspect(command, environ))
    inventory, tpu_slice = Inventory(), None
    with Guard("the reading of the devices") as devices:
        inventory = await asyncio.to_thread(take_inventory, environ)
        tpu_slice = await asyncio.to_thread(find_slice, environ) if inventory.kind == "tpu" else None
    found = await inspecting
    script = found if isinstance(found, ScriptFacts) else ScriptFacts()
    runtime = plan.preflight.runtime or "none"
    with Guard("runtime detection") as detection:
        script = _as_launched(plan, found) if isinstance(found, ScriptFacts) else script
        runtime = plan.preflight.runtime or detect(script, command.target is not None, inventory, environ)
    setting = NodeContext(runtime, *_size(plan), script.traits, environ, inventory, tpu_slice)
    setting = replace(setting, is_default=plan.nproc_is_default)
    degrees, layout, accelerated, why_no_probe = plan.degrees, None, False, ""
    shareable, flags, finds_its_peers = ScriptFacts(), {}, False
    with Guard("the survey") as rest:
        flags = {f"flag {f.name}": redactor.shown("argument", f.name, f.describe()) for f in plan.flags}
        shareable = _for_the_network(script, redactor)
        degrees = _degrees(plan)
        layout, accelerated = _layout(setting, degrees), setting.wants_accelerator
        why_no_probe = _why_no_probe(plan, setting)
        finds_its_peers = "jax-distributed" in script.traits and bool(jax.larger_world(setting))
    # Without the script's facts, the checks would pass for want of anything to look at.
    fault = devices.note or detection.note or rest.note or (found if isinstance(found, str) else "")
    if isinstance(found, str) and runtime == "none":
        why_no_probe = found
    debug(f"runtime {runtime}, {inventory.count} {inventory.kind} devices, script traits {script.traits}")
    arrival = NodeInfo(
        host=socket.gethostname(),
        pid=os.getpid(),
        is_coordinator=False,
        node_rank=plan.rendezvous.node_rank,
        nnodes=plan.rendezvous.nnodes,
        nproc=plan.nproc,
        role=plan.role,
        local_addr=plan.rendezvous.local_addr or "",
        dialled=plan.rendezvous.host,
        patience=plan.rendezvous.join_timeout,
        target=command.target or "",
        arguments=redactor.arguments,
        script=found if isinstance(found, str) else shareable,
        runtime=runtime,
        accelerated=accelerated,
        why_no_probe=devices.note or detection.note or rest.note or why_no_probe,
        layout=layout,
        flags=flags,
        hash_seed=environ.get("PYTHONHASHSEED", ""),
        check_only=plan.preflight.only,
        skip=tuple(sorted(plan.preflight.skip)),
        strict=plan.preflight.strict,
        max_restarts=plan.supervision.max_restarts,
        watch=plan.supervision.watch,
        hang_timeout=plan.supervision.hang_timeout,
        wants_status_views=plan.supervision.wants_status_views,
        least_nnodes=plan.rendezvous.elasticity.least if plan.rendezvous.elasticity else 0,
        warnings=() if finds_its_peers else plan.warnings,
    )
    return NodeFacts(script, setting, degrees, arrival, fault)


async def reread(plan: Plan, found: NodeFacts, redactor: Redactor) -> ScriptFacts | str:
    """The script as it is now. The libraries stay as they were found, since a warm start keeps those."""
    before, now = found.arrival.script, await inspect(plan.command, plan.environment)
    if isinstance(before, str) or isinstance(now, str):
        return before
    return _for_the_network(replace(before, digest=now.digest, problem=now.problem), redactor)


def _size(plan: Plan) -> tuple[int, int]:
    """The ranks that divide the visible devices, and the groups of them in the job."""
    # A task that was given GPUs of its own numbers them from 0, and that is where its LOCAL_RANK must point.
    environ = plan.environment
    if plan.share and not slurm.has_own_gpus(environ, granted_gpus(environ), plan.share.local_size):
        return plan.share.local_size, plan.share.hosts
    return plan.nproc, plan.rendezvous.nnodes


def _as_launched(plan: Plan, script: ScriptFacts) -> ScriptFacts:
    traits = with_users_word(script, plan.command.arguments, plan.environment).traits
    if plan.nproc > 1:  # SPMD has one process on a host, so it is only an option that the script offers
        traits = tuple(trait for trait in traits if trait != "xla-spmd")
    if plan.preflight.runtime:
        traits += (RUNTIMES[plan.preflight.runtime].trait,)
    return replace(script, traits=traits)


def _for_the_network(script: ScriptFacts, redactor: Redactor) -> ScriptFacts:
    problem = script.problem and replace(script.problem, message=redactor.scrub(script.problem.message))
    return replace(script, problem=problem, files=(), packages={})


def _why_no_probe(plan: Plan, setting: NodeContext) -> str:
    if setting.runtime == "none":
        return "no framework found; name one with --runtime"
    if setting.runtime == "jax" and (world := jax.larger_world(setting)):
        return f"JAX finds its peers from {world}"
    if setting.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") not in ("", "0"):
        return "neuron_parallel_compile only extracts graphs"
    if setting.runtime == "jax" and "proxy" in setting.environ.get("JAX_PLATFORMS", ""):
        return "Pathways drives the devices"
    is_lone = plan.nproc * plan.rendezvous.nnodes == 1 and not plan.preflight.only
    if is_lone and setting.inventory.kind != "cpu" and not setting.wants_cpu:
        return "a single rank has nobody to reach"
    if setting.inventory.kind == "tpu" and setting.wants_accelerator:
        # A probe would wait for hosts that are not part of this launch.
        if setting.tpu_slice is None and setting.nnodes == 1:
            return "the size of the TPU slice is unknown"
        if setting.tpu_slice and len(setting.tpu_slice.hosts) * setting.tpu_slice.slices > setting.nnodes:
            return "the TPU slice has more hosts than --nnodes"
    return ""


def _degrees(plan: Plan) -> Degrees:
    """Those given to rankrun, else those that the script is given under their usual names."""
    if plan.degrees != Degrees():
        return plan.degrees
    arguments = " ".join(plan.command.arguments)
    names = (("tensor", "tp"), ("pipeline", "pp"), ("context", "cp"))
    found = (re.search(_DEGREE.format(*pair), arguments) for pair in names)
    return Degrees(*(max(1, int(match[1])) if match else 1 for match in found))


def _layout(setting: NodeContext, degrees: Degrees) -> Layout | None:
    if setting.runtime != "neuron" or degrees == Degrees():
        return None
    world_size, inventory = setting.nnodes * setting.nproc, setting.inventory
    return Layout(
        world_size,
        setting.nproc,
        degrees.tp,
        degrees.pp,
        degrees.cp,
        inventory.family,
        inventory.logical_core_size,
    )
