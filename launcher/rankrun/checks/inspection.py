"""Inspects the script under the ranks' own interpreter, without running it."""

import asyncio
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace

from rankrun.core.codec import decode
from rankrun.core.interpreter import argv_for
from rankrun.core.offload import run_for_json
from rankrun.core.plan import Command
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.script import ScriptFacts, inspect_program

_TIMEOUT_SECONDS = 60


async def inspect_script(command: Command, environment: Mapping[str, str]) -> ScriptFacts | str:
    """Returns the facts about the script, or why it could not be inspected."""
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
    argv = argv_for(command.python, "rankrun.checks.child_main", "inspect-script", command.kind)
    if target := command.source or command.target:
        argv.append(target)
    try:
        result = await run_for_json("the inspection", argv, environment, _TIMEOUT_SECONDS)
    except asyncio.TimeoutError:
        return f"could not inspect the script with {command.python} within {_TIMEOUT_SECONDS} s"
    except OSError as error:
        return f"could not inspect the script with {command.python}: {error}"
    facts: ScriptFacts = decode(ScriptFacts, result)
    if facts.problem and facts.problem.code == "script-missing" and command.kind == "script":
        fix = _advice([target or "", *command.arguments], environment)
        return replace(facts, problem=replace(facts.problem, fix=fix or facts.problem.fix))
    return facts


def _advice(words: list[str], environment: Mapping[str, str]) -> str:
    """The corrected command keeps the options in front of these words, if they were typed on this host."""
    from rankrun_preflight.script import advice_on_command

    options = sys.argv[1 : -len(words)] if sys.argv[-len(words) :] == words else []
    shown = Redactor(environment, [*options, *words]).arguments
    return advice_on_command(shown[len(options) :], [word for word in shown[: len(options)] if word != "--"])
