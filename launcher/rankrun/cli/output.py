"""What the commands print and write: messages, results and reports."""

import contextlib
import io
import json
import os
import sys
from typing import Any

import click

from rankrun.config.options import Options
from rankrun.config.settings import Settings
from rankrun.core.report import write_json


def say(text: str) -> None:
    """Prints a message on standard error."""
    with contextlib.suppress(OSError):  # a closed stream must not end the job
        click.echo(f"rankrun: {text}", err=True)


def show(text: str) -> None:
    """Prints a result on standard output, whose encoding may lack characters of the user's source or logs."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    click.echo(text)


def bar_character() -> str:
    """Returns the character with which bar charts are drawn on standard output."""
    return "\N{FULL BLOCK}" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"


def prepare_output(settings: Settings) -> None:
    """Checks that the report files can be written, and prints the notes about options, before any work."""
    for option in (Options.report, Options.html):
        if not (path := settings.value_of(option)):
            continue
        if os.path.isdir(path) or path.endswith(os.sep):
            raise settings.error(option, f"{path} is a directory; name a file")
        if not os.path.exists(path):
            settings.require_writable(option, os.path.dirname(path))
    for note in settings.notes:
        say(note)


def write_report(settings: Settings, document: dict[str, Any], to_console: bool = True) -> None:
    """Prints the report for `--json`, and writes it for `--report`."""
    if settings.json and to_console:
        click.echo(json.dumps(document, indent=2))
    if path := settings.report:
        try:
            write_json(document, path)
        except OSError as error:
            say(f"cannot write the report {path}: {error.strerror}")
