"""What an agent finds out on its own host: the script as its ranks will see it, and the memory budget."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
from dataclasses import replace

from rankrun.control.codec import decode
from rankrun.control.messages import Arrival
from rankrun.plan import Plan
from rankrun.process.interpreter import argv_for
from rankrun.runtimes import RUNTIMES, detect
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.memory import LayoutError, assess, device_found
from rankrun_preflight.redaction import Redactor, looks_secret, mask
from rankrun_preflight.symmetry.script import ScriptFacts, inspect_program

NO_MODEL = "name the model with --model"
NO_DEVICE = "this host's accelerator cannot be read; name it with --device"
_INSPECTION_SECONDS = 60


async def introduce(plan: Plan, redactor: Redactor) -> Arrival:
    script = await _inspect(plan)
    if isinstance(script, ScriptFacts):
        script = _scrubbed(script, redactor)
        if "gloo" in " ".join(plan.command.arguments):  # as in `--backend gloo`
            script = replace(script, traits=(*(t for t in script.traits if t != "nccl"), "gloo"))
        if plan.preflight.runtime:  # the user vouches for it
            script = replace(script, traits=(*script.traits, RUNTIMES[plan.preflight.runtime].trait))
    known = script if isinstance(script, ScriptFacts) else ScriptFacts()
    flags = {
        f"flag {flag.name}": mask(flag.describe())
        if looks_secret(flag.name)
        else redactor.scrub(flag.describe())
        for flag in plan.flags
    }
    return Arrival(
        host=socket.gethostname(),
        pid=os.getpid(),
        is_coordinator=False,
        node_rank=plan.rendezvous.node_rank,
        nnodes=plan.rendezvous.nnodes,
        nproc=plan.nproc,
        role=plan.role,
        local_addr=plan.rendezvous.local_addr or "",
        patience=plan.rendezvous.join_timeout,
        target=plan.command.target or "",
        arguments=redactor.arguments,
        script=script,
        runtime=plan.preflight.runtime or detect(known, has_script=plan.command.target is not None),
        flags=flags,
        hash_seed=plan.environment.get("PYTHONHASHSEED", ""),
        check_only=plan.preflight.only,
        skip=tuple(sorted(plan.preflight.skip)),
        strict=plan.preflight.strict,
        max_restarts=plan.supervision.max_restarts,
    )


def check_memory(plan: Plan, arrival: Arrival, ranks: int) -> CheckResult:
    if (request := plan.preflight.memory) is None:
        return CheckResult.unchecked("memory", NO_MODEL)
    try:
        if (device := request.device or device_found(plan.environment, plan.nproc)) is None:
            return CheckResult.unchecked("memory", NO_DEVICE)
        if arrival.runtime == "jax" and device.kind != "cpu" and request.world_size is None:
            return CheckResult.unchecked("memory", "a JAX process may drive many cores; give --world-size")
        training = replace(request.training, world_size=request.world_size or ranks)
        result = assess(request.model, training, device).check()
    except LayoutError as error:
        fix = "correct the parallel degrees, or give --world-size."
        return CheckResult.of("memory", [Finding("layout-impossible", "error", str(error), fix)])
    except Exception as error:  # a fault of ours must not cost the job
        return CheckResult.unchecked("memory", f"the check broke: {error!r}")
    saves_memory = isinstance(arrival.script, ScriptFacts) and "saves-memory" in arrival.script.traits
    if result.status == "fail" and saves_memory and training.zero is None:
        doubt = "\nGoing on, since the script seems to shard or freeze weights; give --zero to be sure."
        findings = (replace(f, severity="warning", message=f.message + doubt) for f in result.findings)
        return CheckResult.of("memory", findings, result.note)
    return result


async def _inspect(plan: Plan) -> ScriptFacts | str:
    command = plan.command
    if command.kind == "program" and command.target is not None:
        return inspect_program(command.target, plan.environment.get("PATH"))
    if not shutil.which(command.python, path=plan.environment.get("PATH")):
        message = f"cannot find the interpreter {command.python}"
        return ScriptFacts(
            problem=Finding("script-missing", "error", message, "correct the command or PYTHON_EXEC.")
        )
    arguments = [command.kind, *([] if command.target is None else [command.target])]
    argv = argv_for(command.python, "rankrun.control.inspection", *arguments)
    try:
        output = await asyncio.wait_for(_output_of(argv, plan), _INSPECTION_SECONDS)
        return decode(ScriptFacts, json.loads(output.splitlines()[-1]))
    except (OSError, ValueError, IndexError, asyncio.TimeoutError):
        return f"could not inspect the script with {command.python}"


async def _output_of(argv: list[str], plan: Plan) -> bytes:
    process = await asyncio.create_subprocess_exec(
        *argv,
        env=dict(plan.environment),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        return (await process.communicate())[0]
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


def _scrubbed(script: ScriptFacts, redactor: Redactor) -> ScriptFacts:
    if script.problem is None:
        return script
    return replace(script, problem=replace(script.problem, message=redactor.scrub(script.problem.message)))
