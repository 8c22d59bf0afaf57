"""Reads the small text, JSON and TOML files that users write, with size limits and helpful errors."""

import codecs
import json
import os
import re
import sys
import unicodedata
from typing import Any

MAX_BYTES = 1 << 20
_MAX_REPAIRED = 256 << 10  # files that people edit are small, and repairing is slow


class UnreadableFileError(ValueError):
    """A file cannot be read or parsed. The message names the file and the cause."""


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> str:
    """Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped, and all line endings become LF."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UnreadableFileError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise UnreadableFileError(f"{path} is larger than the limit of {max_bytes // 1024} KiB")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableFileError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def stamp(path: str) -> str:
    """A string that changes whenever the file does, for cache keys. It is empty if the file is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


# JSON, in which comments and trailing commas are tolerated.

# Strings match first, so that their contents are left alone. Closing marks are optional, so that an unclosed
# string or comment does not make the search quadratic.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")


def parse_json(text: str, name: str, max_repaired: int = _MAX_REPAIRED) -> object:
    """Parses JSON. Errors call the text `name`. Past `max_repaired` characters, it must be standard."""
    if not text.strip():
        raise UnreadableFileError(f"{name} is empty")
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            if len(text) > max_repaired:
                raise
            return json.loads(_TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text)))
    except json.JSONDecodeError as error:
        place = f"{name}:{error.lineno}:{error.colno}"
        raise UnreadableFileError(f"{place}: this is not JSON: {error.msg}") from error
    except RecursionError as error:
        raise UnreadableFileError(f"{name} is nested too deeply") from error
    except ValueError as error:
        raise UnreadableFileError(f"{name} holds a number with too many digits") from error


def _blank(match: re.Match[str]) -> str:
    """Replaces anything but a string with spaces, so that errors keep their line and column."""
    return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])


# TOML.

# The characters that a web page or a word processor leaves in place of a space or a quote.
PASTED = re.compile("[\u00a0\u200b\u202f\u2018\u2019\u201c\u201d]")
MAX_KEY_PARTS = 16
MAX_WORD = 1024
# Strings and comments match as a whole, so that their contents are left alone. Closing marks are optional.
_KEY_PART = r"""(?:[\w+-]+|"(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?)"""
_TOKEN = (
    r'''(?s:"""(?:[^"\\]|\\.|"(?!""))*"{0,5})'''
    r"""|'''(?:[^']|'(?!''))*'{0,5}|#.*"""
    rf"|(?P<words>{_KEY_PART}(?:[ \t]*\.[ \t]*{_KEY_PART}){{0,{MAX_KEY_PARTS - 1}}})"
    r"(?=[ \t]*(?P<next>[.=]?))"
)


def read_toml(path: str) -> dict[str, Any]:
    """Reads a TOML file. Raises `UnreadableFileError`."""
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    _check_limits(text, path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        limit = "rankrun's files have at most three levels of tables and lists"
        raise UnreadableFileError(f"{path} is nested too deeply; {limit}") from None
    except ValueError as error:
        raise UnreadableFileError(_explain(str(error), text, path)) from error


def _check_limits(text: str, path: str) -> None:
    """Rejects deep keys and long numbers, because the parser's time and memory are quadratic in both."""
    for token in re.finditer(_TOKEN, text):
        words = token["words"] or ""
        if token["next"] == "." and words.count(".") >= MAX_KEY_PARTS - 1:
            cause = f"a dotted key has more than the limit of {MAX_KEY_PARTS} parts"
        elif len(words) > MAX_WORD and (token["next"] or words[0] not in "\"'"):
            cause = f"a key or a number is longer than the limit of {MAX_WORD:,} characters"
        else:
            continue
        line = text.count("\n", 0, token.start()) + 1
        raise UnreadableFileError(f"{path}:{line}: {cause}")


def _explain(complaint: str, text: str, path: str) -> str:
    position = re.search(r" \(at line (\d+), column \d+\)", complaint)
    line = int(position[1]) if position else len(text.rstrip().split("\n"))
    cause = complaint.partition(" (at ")[0]
    written = text.split("\n")[line - 1]
    if pasted := PASTED.search(written):
        cause += f"; the line holds a {unicodedata.name(pasted[0]).lower()}"
    # Only the key is repeated, since the rest of the line may hold a secret.
    key = re.match(r"\s*(\[+[\w. -]{1,60}\]*|[\w.-]{1,60}(?=\s*[=:]|\s+\S))", written)
    place = f"{path}:{line}: {key[1]}" if key else f"{path}:{line}"
    return f"{place}: not valid TOML: {cause[:1].lower()}{cause[1:]}"
