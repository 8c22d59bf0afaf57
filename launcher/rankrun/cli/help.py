"""Lays out `rankrun --help`, which is an overview, and the complete help of each command."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import click

from rankrun.cli.commands import COMMANDS
from rankrun.config.options import LAUNCH, MEMORY, Option, Options

# The overview describes these, and only names the others.
_COMMON = (
    *(Options.nnodes, Options.nproc_per_node, Options.node_rank, Options.master_addr, Options.master_port),
    *(Options.rdzv_backend, Options.rdzv_endpoint, Options.standalone),
    *(Options.platform, Options.hosts, Options.hostfile, Options.tpu),
    *(Options.module, Options.no_python, Options.max_restarts, Options.log_dir, Options.tee),
    *(Options.config, Options.env, Options.hang_timeout, Options.dry_run, Options.report),
    *(Options.stall_timeout, Options.spare_nodes, Options.webhook),
    *(Options.skip, Options.no_preflight, Options.strict, Options.rehearse),
)
_MOST_OPTIONS_WITHOUT_HEADINGS = 20
_INTRODUCTION = (
    "A replacement for torchrun that checks a distributed job before it starts, and explains why it hangs "
    "or fails."
)
_MEMORY = (
    "With --model NAME, a launch first checks that the job fits in HBM. It takes all the options that "
    "`rankrun memory --help` describes, such as --device, --tp, --zero and --seq-len."
)
_VARIABLES = (
    "Options can also be set by environment variables such as RANKRUN_NPROC_PER_NODE, and torchrun's by "
    "PET_NPROC_PER_NODE and the like."
)
_MORE_HELP = (
    "`rankrun run --help` describes every option of a launch in full, and `rankrun COMMAND --help` those of "
    "another command. `rankrun --version` prints the version."
)


def write_overview(formatter: click.HelpFormatter) -> None:
    formatter.write_usage("rankrun", "[OPTIONS] SCRIPT [ARGS]...")
    formatter.write_usage("rankrun", "COMMAND [OPTIONS] [ARGS]...", prefix=" " * len("Usage: "))
    _write_paragraph(formatter, _INTRODUCTION)
    with formatter.section("Commands"):
        formatter.write_dl([(f"rankrun {name}", spec.summary) for name, spec in COMMANDS.items()])
    for title, options in _by_group(option for option in LAUNCH if option not in MEMORY).items():
        with formatter.section(title):
            _write_options(formatter, [option for option in options if option in _COMMON], in_full=False)
            _write_names(formatter, [option for option in options if option not in _COMMON])
    with formatter.section("Memory check"):
        formatter.write_text(_MEMORY)
    _write_paragraph(formatter, _VARIABLES)
    _write_paragraph(formatter, _MORE_HELP)


def write_command_help(formatter: click.HelpFormatter, name: str) -> None:
    spec = COMMANDS[name]
    formatter.write_usage(f"rankrun {name}", f"[OPTIONS] {spec.operands}".rstrip())
    _write_paragraph(formatter, f"{spec.summary} {spec.details}")
    is_a_launch = set(LAUNCH) <= {*spec.options, *spec.refused}
    options = [option for option in spec.options if not (is_a_launch and option in MEMORY)]
    if len(options) > _MOST_OPTIONS_WITHOUT_HEADINGS:
        groups = _by_group(options)
    else:
        groups = {"Options": options} if options else {}
    for title, members in groups.items():
        with formatter.section(title):
            _write_options(formatter, members, in_full=True)
    if is_a_launch:
        with formatter.section("Memory check"):
            formatter.write_text(_MEMORY)
        _write_paragraph(formatter, _VARIABLES)


def _by_group(options: Iterable[Option[Any]]) -> dict[str, list[Option[Any]]]:
    groups: dict[str, list[Option[Any]]] = {}
    for option in options:
        groups.setdefault(option.group, []).append(option)
    return groups


def _write_paragraph(formatter: click.HelpFormatter, text: str) -> None:
    formatter.write_paragraph()
    formatter.write_text(text)


def _write_options(formatter: click.HelpFormatter, options: Sequence[Option[Any]], in_full: bool) -> None:
    rows = []
    for option in options:
        short = f"-{option.short}, " if option.short else ""
        text = option.help if in_full else option.help.partition(". ")[0].rstrip(".") + "."
        rows.append((f"{short}--{option.name} {option.metavar}".rstrip(), text))
    formatter.write_dl(rows)


def _write_names(formatter: click.HelpFormatter, options: Sequence[Option[Any]]) -> None:
    """Lists options without describing them. click's own wrapping would break a name at its dashes."""
    indent = " " * formatter.current_indent
    text = "Also: " + " ".join(f"--{option.name}" for option in options)
    lines = textwrap.wrap(
        text, formatter.width, initial_indent=indent, subsequent_indent=indent + "  ", break_on_hyphens=False
    )
    formatter.write("".join(f"{line}\n" for line in lines))
