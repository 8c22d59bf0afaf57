"""A Hugging Face config.json: finding it, parsing it, and taking typed values from it."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..spelling import did_you_mean
from ..textfile import UnreadableFileError, read_text

MAX_FILE_BYTES = 8 << 20  # label maps and lists of quantised modules run to megabytes
MAX_SIZE = 1 << 31

# Strings match first, so that their contents are left alone. Nothing here needs its closing mark: no rescans.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.json)")


class ModelError(ValueError):
    """The file is no model configuration. The message names it and the cause."""


class UncountableError(Exception):
    """The configuration may well be valid, but we cannot count its parameters."""


@dataclass(frozen=True)
class Config:
    file: str
    values: Mapping[str, Any]
    prefix: str = ""  # where in the file these values lie, such as "text_config."

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key)
        if value is None:
            if default is None:
                raise UncountableError(f"{self.file} gives no {self.prefix}{key}")
            return default
        if isinstance(value, list):
            raise UncountableError(f"{self.prefix}{key} in {self.file} differs from layer to layer")
        if isinstance(value, str) and re.fullmatch(r"\d{1,10}", value):
            value = int(value)
        if type(value) not in (int, float) or not 0 < value < MAX_SIZE or value % 1:
            raise self._wrong(key, f"a whole number from 1 to {MAX_SIZE - 1}")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key)
        if value not in (None, True, False):
            raise self._wrong(key, "true or false")
        return default if value is None else bool(value)

    def text(self, key: str) -> str:
        value = self.values.get(key)
        if not isinstance(value, str | None):
            raise self._wrong(key, "a string")
        return value or ""

    def section(self, key: str) -> "Config | None":
        value = self.values.get(key)
        if not isinstance(value, dict | None):
            raise self._wrong(key, "an object")
        return Config(self.file, value, f"{self.prefix}{key}.") if value else None

    def _wrong(self, key: str, wanted: str) -> ModelError:
        value = self.values[key]
        shown = f"a {type(value).__name__}" if isinstance(value, dict | list) else json.dumps(value)[:40]
        return ModelError(f"{self.file}: {self.prefix}{key} must be {wanted}, not {shown}")


def read_config(path: str) -> Config:
    file = _locate(os.path.expanduser(path))
    try:
        text = read_text(file, MAX_FILE_BYTES)
    except UnreadableFileError as error:
        raise ModelError(str(error)) from error
    values = _parse(text, file)
    if not isinstance(values, dict):
        raise ModelError(f"{file}: a model's config.json holds one JSON object, in braces")
    return Config(file, values)


def _locate(path: str) -> str:
    if os.path.isdir(path):
        file = os.path.join(path, "config.json")
        if not os.path.exists(file):
            raise ModelError(f"the folder {path} has no config.json")
        return file
    if os.path.exists(path):
        return path
    folder, name = os.path.split(path)
    with suppress(OSError):
        hint = did_you_mean(name, os.listdir(folder or ".")[:1000])
        raise ModelError(f"no such file or folder: {path}{hint}")
    hint = (
        "; if it is a hub name, download its config.json and give that" if _HUB_NAME.fullmatch(path) else ""
    )
    raise ModelError(f"no such file or folder: {path}{hint}")


def _parse(text: str, file: str) -> object:
    if not text.strip():
        raise ModelError(f"{file} is empty")
    try:
        return json.loads(_TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text)))
    except json.JSONDecodeError as error:
        raise ModelError(f"{file}:{error.lineno}:{error.colno}: this is not JSON: {error.msg}") from error
    except RecursionError as error:
        raise ModelError(f"{file} is nested too deeply to be a model's config.json") from error
    except ValueError as error:
        raise ModelError(f"{file} holds a number with too many digits") from error


def _blank(match: re.Match[str]) -> str:
    """Spaces in place of anything but a string, so that errors keep their line and column."""
    return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])
