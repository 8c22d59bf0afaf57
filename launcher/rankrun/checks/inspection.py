"""Finds out what the ranks' own interpreter sees of the script (see inspection_main.py)."""

import asyncio
import json
import shutil
import subprocess
from collections.abc import Mapping

from rankrun.core.child_output import ErrorOutput
from rankrun.core.codec import decode
from rankrun.core.interpreter import argv_for
from rankrun.core.plan import Command
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.script.facts import ScriptFacts, inspect_program

_SECONDS = 60


async def inspect(command: Command, environment: Mapping[str, str]) -> ScriptFacts | str:
    """The reason instead, where the script cannot be inspected."""
    with Guard("the inspection of the script") as guard:
        return await _inspect(command, environment)
    return guard.note


async def _inspect(command: Command, environment: Mapping[str, str]) -> ScriptFacts | str:
    if command.kind == "program" and command.target is not None:
        return inspect_program(command.target, environment.get("PATH"))
    if not shutil.which(command.python, path=environment.get("PATH")):
        message = f"cannot find the interpreter {command.python}"
        return ScriptFacts(
            problem=Finding("script-missing", "error", message, "correct the command or PYTHON_EXEC.")
        )
    target = command.source or command.target
    argv = argv_for(
        command.python, "rankrun.checks.inspection_main", command.kind, *([target] if target else [])
    )
    try:
        answer = await asyncio.wait_for(answer_of("the inspection", argv, environment), _SECONDS)
    except asyncio.TimeoutError:
        return f"could not inspect the script with {command.python} within {_SECONDS} s"
    except OSError as error:
        return f"could not inspect the script with {command.python}: {error}"
    return decode(ScriptFacts, answer)


async def answer_of(child: str, argv: list[str], environment: Mapping[str, str]) -> object:
    """The JSON on the last line of a child's output. Raises `ChildProcessError` if it ends without one."""
    process = await asyncio.create_subprocess_exec(
        *argv,
        env=dict(environment),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        output, printed = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    (errors := ErrorOutput(child)).add(printed + b"\n")
    try:
        return json.loads(output.splitlines()[-1])
    except (ValueError, IndexError):
        raise ChildProcessError(errors.describe_death(await process.wait())) from None
