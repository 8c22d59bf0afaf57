"""Where a command's report goes, and what is said before the command begins."""

import contextlib
import io
import json
import os
import sys
from typing import Any

import click

from rankrun.config.settings import Settings
from rankrun.core.report import write_json


def prepare(settings: Settings) -> None:
    for key in ("report", "html"):
        if (path := settings[key]) and (os.path.isdir(path) or path.endswith(os.sep)):
            raise settings.error(key, f"{path} is a folder; name a file")
        if path and not os.path.exists(path):
            check_folder(settings, key, os.path.dirname(path))
    for note in settings.notes:
        say(note)


def publish(settings: Settings, document: dict[str, Any], to_console: bool = True) -> None:
    if settings["json"] and to_console:
        click.echo(json.dumps(document, indent=2))
    if path := settings["report"]:
        try:
            write_json(document, path)
        except OSError as error:
            say(f"cannot write the report {path}: {error.strerror}")


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # nobody is listening, which must not end the job
        click.echo(f"rankrun: {text}", err=True)


def check_folder(settings: Settings, key: str, folder: str) -> None:
    """Refuses a folder that could not be made or written, without making it."""
    existing = os.path.abspath(folder)
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if not os.path.isdir(existing):
        raise settings.error(key, f"{existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise settings.error(key, f"cannot write in {existing}")


def bar_character() -> str:
    return "\N{FULL BLOCK}" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"


def show(text: str) -> None:
    """On standard output, whose encoding may lack a character of the user's source or logs."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    click.echo(text)
