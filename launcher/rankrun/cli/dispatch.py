"""Finds the command that the words name, and runs it."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from rankrun import __version__
from rankrun.cli.parsing import TableCommand
from rankrun.config.options import BY_KEY, JSON, LAUNCH, MEMORY, REHEARSAL, REHEARSAL_ALONE
from rankrun.core.report import EXIT_USAGE, UsageError

COMMANDS = ("run", "check", "scan", "memory", "rehearse", "status", "explain", "doctor", "completion")
# These were possible names of scripts in an earlier release, and a script keeps its name.
_ADDED_COMMANDS = ("doctor",)
_EPILOG = """\b
Other commands:
  rankrun check [OPTIONS] [SCRIPT [ARGS]...]   the same checks, then stop
  rankrun scan PATH...                         find rank divergence in source
  rankrun memory [OPTIONS] [SCRIPT [ARGS]...]  the memory budget alone
  rankrun rehearse [OPTIONS] SCRIPT [ARGS]...  run the script on imaginary devices
  rankrun status [RUN]                         where each rank of a live job is
  rankrun explain [RUN | LOG...]               why a run ended; also reads any job's logs
  rankrun doctor                               test rankrun itself on this machine
  rankrun completion bash|zsh|fish             a script for your shell's Tab key

Options may also come from PET_* and RANKRUN_* variables, such as RANKRUN_NPROC_PER_NODE."""
_OPTIONAL_SCRIPT = "[SCRIPT [ARGS]...]"
_OF_A_LAUNCH = "nnodes nproc_per_node module config env flag gate strict report device world_size".split()
_REHEARSAL_OPTIONS = (*(BY_KEY[key] for key in _OF_A_LAUNCH), *REHEARSAL[1:], *REHEARSAL_ALONE, JSON)
_MEMORY_OPTIONS = (
    *MEMORY,
    *(BY_KEY[key] for key in ("nnodes", "nproc_per_node", "config", "strict", "report")),
    JSON,
)


def command_for(words: Sequence[str]) -> tuple[TableCommand, Sequence[str]]:
    """`run` may be left out, as torchrun has no subcommands."""
    if not words or words[0] not in COMMANDS or (words[0] in _ADDED_COMMANDS and _is_a_job(words[0])):
        return _command("run"), words
    return _command(words[0]), words[1:]


def _is_a_job(name: str) -> bool:
    """Whether `rankrun NAME` would find something to launch, also where variables say what kind it is."""
    import shutil
    from importlib.machinery import PathFinder

    from rankrun.config.settings import Settings

    if PathFinder.find_spec("__main__", [name]) if os.path.isdir(name) else os.path.exists(name):
        return True
    try:
        settings = Settings({}, os.environ)
        if settings["module"]:
            return bool(PathFinder.find_spec(name, ["", *sys.path]))
        return bool(settings["no_python"] and shutil.which(name))
    except UsageError:  # no launch would start with these variables
        return False


def _command(name: str) -> TableCommand:
    """Each imports only what it needs."""
    title = f"rankrun {name}"
    if name in ("status", "explain"):
        from rankrun.cli.status import EXPLAIN_OPTIONS, STATUS_OPTIONS, explain, status

        if name == "status":
            return TableCommand(title, STATUS_OPTIONS, status, "[RUN]", interspersed=True)
        return TableCommand(title, EXPLAIN_OPTIONS, explain, "[RUN | LOG...]", interspersed=True)
    if name == "scan":
        from rankrun.cli import scan

        return TableCommand(title, scan.OPTIONS, scan.command, "PATH...", interspersed=True)
    if name == "memory":
        from rankrun.config import memory

        return TableCommand(title, _MEMORY_OPTIONS, memory.command, _OPTIONAL_SCRIPT)
    if name == "rehearse":
        from rankrun.cli import rehearse

        return TableCommand(title, _REHEARSAL_OPTIONS, rehearse.command, "SCRIPT [ARGS]...")
    if name == "doctor":
        from rankrun.cli import doctor

        return TableCommand(title, doctor.OPTIONS, doctor.command, "", interspersed=True)
    if name == "completion":
        from rankrun.cli import completion

        return TableCommand(title, (), completion.command, "bash|zsh|fish")
    _import_asyncio_without_tls()
    from rankrun.cli import run

    if name == "check":
        return TableCommand(title, (*LAUNCH, JSON), run.check, _OPTIONAL_SCRIPT)
    return TableCommand("rankrun", LAUNCH, run.run, "SCRIPT [ARGS]...", _EPILOG)


def dispatch() -> NoReturn:
    _fill_closed_streams()
    command, words = command_for(sys.argv[1:])
    click.version_option(__version__, prog_name="rankrun", message="%(prog)s %(version)s")(command)
    try:
        sys.exit(command.main(words, command.name, standalone_mode=False))
    except (UsageError, click.ClickException) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"rankrun: {message}", err=True)
        sys.exit(EXIT_USAGE)
    except OSError as error:  # such as a working folder that is gone, or a full disk under `--json`
        click.echo(f"rankrun: {error}", err=True)
        sys.exit(EXIT_USAGE)
    except click.Abort:
        sys.exit(130)


def _import_asyncio_without_tls() -> None:
    """A launcher has no use for it, and it would cost 20 ms. `ssl` itself can still be imported."""
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]
        try:
            import asyncio  # noqa: F401
        finally:
            del sys.modules["ssl"]


def _fill_closed_streams() -> None:
    """Else the next file that we open would take a standard stream's number, and its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
