"""TOML files as people really save them."""

import re
import sys
import unicodedata
from typing import Any

from rankrun_preflight.textfile import UnreadableFileError, read_text

# What a web page or a word processor leaves in place of a space or a quote.
PASTED = re.compile("[\u00a0\u200b\u202f\u2018\u2019\u201c\u201d]")


def read_toml(path: str) -> dict[str, Any]:
    """Raises `UnreadableFileError`."""
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
    except RecursionError:
        limit = "rankrun's files have at most three levels of tables and lists"
        raise UnreadableFileError(f"{path} is nested too deeply; {limit}") from None
    except ValueError as error:
        raise UnreadableFileError(_explain(str(error), text, path)) from error


def _explain(complaint: str, text: str, path: str) -> str:
    position = re.search(r" \(at line (\d+), column \d+\)", complaint)
    line = int(position[1]) if position else len(text.rstrip().split("\n"))
    cause = complaint.partition(" (at ")[0]
    written = text.split("\n")[line - 1]
    if pasted := PASTED.search(written):
        cause += f"; the line holds a {unicodedata.name(pasted[0]).lower()}"
    place = f"{path}:{line}: {written.partition('=')[0].strip()[:60]}".removesuffix(": ")
    return f"{place}: not valid TOML: {cause[:1].lower()}{cause[1:]}"
