"""`rankrun completion`, and the answers to the shell when the user presses Tab.

The shell scripts and their protocol are click's. The candidates are ours, because click knows neither that
`run` is optional nor torchrun's abbreviations.
"""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
from click.shell_completion import CompletionItem, ShellComplete, get_completion_class

from rankrun.checks import CHECKS
from rankrun.cli.commands import COMMANDS
from rankrun.cli.dispatch import COMPLETION_VARIABLE, command_for
from rankrun.cli.parsing import BUILT_IN_OPTIONS
from rankrun.config.options import Option, Options, RawOptions
from rankrun.config.values import Choice
from rankrun.core.report import UsageError
from rankrun.platforms import PLATFORMS
from rankrun.runs import catalogue
from rankrun_preflight.guard import debug
from rankrun_preflight.hardware import CHIPS

_SHELLS = ("bash", "zsh", "fish")
# The usual values of options that also accept others.
_USUAL_VALUES: Mapping[Option[Any], Iterable[str]] = {
    Options.device: ("cpu", *CHIPS),
    Options.nproc_per_node: ("auto", "gpu", "tpu", "neuron", "cpu"),
    Options.platform: PLATFORMS,
    Options.skip: CHECKS,
}


def completion(raw: RawOptions, words: Sequence[str]) -> int:
    shell = _shell(" ".join(words))
    try:
        click.echo(shell.source())
    except RuntimeError as error:  # early releases of click 8.1 raise it if bash is older than 4.4
        raise UsageError(str(error)) from error
    return 0


def answer_shell(instruction: str) -> int:
    """Carries out an instruction of click's protocol, such as `bash_complete` or `zsh_source`."""
    name, _, action = instruction.partition("_")
    if action != "complete":
        return completion({}, [name])
    shell = _shell(name)
    before, current = shell.get_completion_args()
    items = [CompletionItem(word) for word in suggestions(before, current)]
    # An item of the type "file" makes the shell complete the names of files.
    click.echo("\n".join(map(shell.format_completion, items or [CompletionItem(current, type="file")])))
    return 0


def _shell(name: str) -> ShellComplete:
    shell_class = get_completion_class(name)
    if name not in _SHELLS or shell_class is None:
        raise UsageError(f"name one shell: {', '.join(_SHELLS)}")
    return shell_class(click.Command("rankrun"), {}, "rankrun", COMPLETION_VARIABLE)


def suggestions(before: Sequence[str], current: str) -> list[str]:
    """Returns the words that could replace the `current` one, which follows the words `before`."""
    # zsh and fish treat `--option=value` as one word, and cannot complete the name of a file within it.
    if current.startswith("--") and "=" in current:
        name, _, start = current.partition("=")
        values = suggestions([*before, name], start) or _paths(start)
        return [f"{name}={value}" for value in values]
    # bash makes a word of the equals sign.
    before = [word for word in before if word != "="]
    if current == "=":
        current = ""
    found = sorted(word for word in _candidates(before, current) if word.startswith(current))
    # A command must not hide a script whose name starts the same way.
    if found and not before and not current.startswith("-"):
        found += sorted(name for name in os.listdir() if name.startswith(current) and name.endswith(".py"))
    return found


def _candidates(before: Sequence[str], current: str) -> Iterable[str]:
    command, words = command_for(before)
    needs_value: Option[Any] | None = None
    for word in words:
        if needs_value:
            needs_value = None
        elif word.startswith("-"):
            option = command.option_for(word)
            if option and option.kind != "switch" and "=" not in word:
                needs_value = option
        elif command.takes_script:  # the remaining words are the script's
            return ()
    if needs_value:
        return _values_of(needs_value)
    if current.startswith("-"):
        return [f"--{name}" for name in (*command.options, *BUILT_IN_OPTIONS)]
    if before:
        return _operands_of(before[0], current)
    return COMMANDS if current else ()


def _values_of(option: Option[Any]) -> Iterable[str]:
    return option.parse.names if isinstance(option.parse, Choice) else _USUAL_VALUES.get(option, ())


def _operands_of(command: str, current: str) -> Iterable[str]:
    if command == "completion":
        return _SHELLS
    # `explain` also takes the names of logs. The id of a run or a SLURM job starts with a digit.
    if command == "status" or (command == "explain" and current[:1].isdecimal()):
        infos = [run.info for run in catalogue.all_runs(os.environ, debug)]
        return {name for info in infos for name in (info.id, info.slurm_job_id) if name}
    return ()


def _paths(start: str) -> list[str]:
    """Returns the paths that begin with `start`, spelt as it is, with a slash after each directory."""
    expanded = os.path.expanduser(start)
    found = glob.glob(f"{glob.escape(expanded)}*")
    if len(found) == 1 and os.path.isdir(found[0]):  # the shell would end the word after a lone match
        found += glob.glob(f"{glob.escape(found[0])}/*")
    slashed = (f"{path}/" if os.path.isdir(path) else path for path in found)
    return sorted(start + path.removeprefix(expanded) for path in slashed)
