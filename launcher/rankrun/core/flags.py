"""The launcher's side of feature flags: their types, and their delivery to a rank."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from rankrun_preflight.ranksets import format_ranks

Value = bool | int | float | str

VALUE_PREFIX = "RANKRUN_FLAG_"
HERE_PREFIX = "RANKRUN_HERE_"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = {**_BOOLEANS, "1": True, "0": False, "yes": True, "no": False, "on": True, "off": False}


@dataclass(frozen=True)
class Flag:
    """A feature flag. `gate` holds the ranks on which it has side effects, and None stands for all."""

    name: str
    value: Value = True
    gate: frozenset[int] | None = None

    def is_here(self, rank: int) -> bool:
        return bool(self.value) and (self.gate is None or rank in self.gate)

    def describe(self) -> str:
        """Returns the value as JSON, which shows its type, followed by the gate."""
        gate = "" if self.gate is None else f" on ranks {format_ranks(self.gate)}"
        return json.dumps(self.value) + gate


def parse_name(text: str) -> str:
    """Normalises case and dashes, because the name also becomes part of an environment variable's."""
    if not _NAME.fullmatch(text.strip()):
        raise ValueError(
            f"{text!r} is not a flag name: start with a letter, then use letters, digits, _ or -"
        )
    return text.strip().lower().replace("-", "_")


def parse_switch(text: str) -> bool:
    if (value := _SWITCHES.get(text.strip().lower())) is None:
        raise ValueError(f"expected true or false, not {text!r}")
    return value


def parse_value(text: str, declared: Value | None = None) -> Value:
    """Parses `text` as the type of the `declared` value, or else as the type that it looks like."""
    if isinstance(declared, bool):
        return parse_switch(text)
    inferred = _infer(text)
    if isinstance(declared, str):
        return inferred if isinstance(inferred, str) else text
    if declared is None or type(inferred) is type(declared):
        return inferred
    if isinstance(declared, float) and type(inferred) is int:
        return float(inferred)
    raise ValueError(f"expected {'a number' if isinstance(declared, float) else 'an integer'}, not {text!r}")


def variables_for(flags: Iterable[Flag], rank: int) -> dict[str, str]:
    """Returns the environment variables through which a rank gets the flags."""
    variables, typed = {}, {}
    for flag in flags:
        here = flag.is_here(rank)
        typed[flag.name] = {"value": flag.value, "here": here}
        text = flag.value if isinstance(flag.value, str) else json.dumps(flag.value)
        variables[VALUE_PREFIX + flag.name.upper()] = text
        variables[HERE_PREFIX + flag.name.upper()] = str(int(here))
    return {**variables, "RANKRUN_FLAGS": json.dumps(typed)}


def _infer(text: str) -> Value:
    word = text.strip()
    if word.lower() in _BOOLEANS:
        return _BOOLEANS[word.lower()]
    if _INTEGER.fullmatch(word):
        return int(word)
    if _DECIMAL.fullmatch(word) and math.isfinite(float(word)):
        return float(word)
    if len(word) > 1 and word[0] == word[-1] == '"':
        return word[1:-1]
    return text
