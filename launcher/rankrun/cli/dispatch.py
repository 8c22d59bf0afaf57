"""Finds the command that the arguments name, runs it, and turns its errors into an exit code."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from rankrun._version import __version__
from rankrun.cli.commands import COMMANDS
from rankrun.cli.parsing import TableCommand
from rankrun.core.report import EXIT_USAGE, UsageError

# The script that `rankrun completion` prints sets this when it asks rankrun for completions.
COMPLETION_VARIABLE = "_RANKRUN_COMPLETE"
# An earlier release launched a script with one of these names, so such a script still takes precedence.
_ADDED_COMMANDS = ("attach", "doctor", "runs", "wrap")


def dispatch() -> NoReturn:
    _reopen_closed_streams()
    try:
        sys.exit(_run(sys.argv[1:]))
    except click.ClickException as error:
        _fail(error.format_message())
    except (UsageError, OSError) as error:  # such as a deleted working directory, or a full disk
        _fail(str(error))
    except click.Abort:
        sys.exit(130)


def _run(words: Sequence[str]) -> int:
    if instruction := os.environ.get(COMPLETION_VARIABLE):
        from rankrun.cli.completion import answer_shell

        return answer_shell(instruction)
    command, words = command_for(words)
    click.version_option(__version__, prog_name="rankrun", message="%(prog)s %(version)s")(command)
    exit_code: int = command.main(words, command.name, standalone_mode=False)
    return exit_code


def command_for(words: Sequence[str]) -> tuple[TableCommand, Sequence[str]]:
    """Returns the command and its words. `run` may be omitted, because torchrun has no subcommands."""
    if not words or words[0] not in COMMANDS or (words[0] in _ADDED_COMMANDS and _is_launchable(words[0])):
        return TableCommand(None), words
    return TableCommand(words[0]), words[1:]


def _is_launchable(name: str) -> bool:
    """Whether `name` is a script, or the module or program that a variable such as PET_MODULE asks for."""
    import shutil
    from importlib.machinery import PathFinder

    from rankrun.config.settings import Settings

    if PathFinder.find_spec("__main__", [name]) if os.path.isdir(name) else os.path.exists(name):
        return True
    try:
        settings = Settings({}, os.environ)
        if settings.module:
            spec = PathFinder.find_spec(name, ["", *sys.path])
            # Any directory counts as a package, but only one with a __main__ can be run.
            if spec and spec.submodule_search_locations is not None:
                spec = PathFinder.find_spec("__main__", list(spec.submodule_search_locations))
            return bool(spec)
        return bool(settings.no_python and shutil.which(name))
    except UsageError:  # no launch could start in this environment
        return False


def _fail(message: str) -> NoReturn:
    click.echo(f"rankrun: {message}", err=True)
    sys.exit(EXIT_USAGE)


def _reopen_closed_streams() -> None:
    """Points closed standard streams at /dev/null, or the next file opened would receive their output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
