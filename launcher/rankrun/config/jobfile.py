"""The TOML job file: any option as a key, plus `script`, `args`, `[flags]` and `[env]`."""

import bisect
import json
import math
import os
import re
from dataclasses import dataclass, field
from typing import Any

from rankrun.config import values
from rankrun.config.options import LAUNCH, NODES, Option
from rankrun.core import flags as flagset
from rankrun.core.flags import Flag
from rankrun.core.report import UsageError
from rankrun_preflight.ranksets import MAX_RANK
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.spelling import did_you_mean
from rankrun_preflight.userfiles import UnreadableFileError, parse_toml, read_text

FORMAT = 1
_OPTIONS = {option.key: option for option in LAUNCH if option.key not in ("config", "flag", "gate", "env")}
_OWN_KEYS = ("format", "script", "args", "flags", "env")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.@-]+(?<!\.json)")
_LISTS = ("local_ranks_filter", "signals_to_handle", "duplicate_stdout_filters", "duplicate_stderr_filters")
MAX_OPTION_LENGTH = 8192
MAX_OPTION_VALUES = 256
MAX_TABLE_ENTRIES = 4096
# Linux passes no longer argument or variable to a program.
MAX_TEXT_LENGTH = 128 << 10
MAX_GATED_RANKS = 2 * (MAX_RANK + 1)
_MAX_PROBLEM = 400
_KEY = r"""(?:^\[*|[.{,]) ?["']?([\w-]+)["']?(?= ?[=.\]])"""


@dataclass(frozen=True)
class Given:
    """A parsed value, and the words that say where it was given."""

    value: Any
    place: str


@dataclass
class JobFile:
    text: str | None = None
    options: dict[str, list[Given]] = field(default_factory=dict)
    flags: dict[str, Flag] = field(default_factory=dict)
    script: str | None = None
    arguments: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)


def usage_error(place: str, problem: object) -> UsageError:
    """A problem often repeats what was given, which may be long or hold a secret."""
    text = Redactor(os.environ).scrub_value(str(problem))
    if len(text) > _MAX_PROBLEM:  # the cause stands before the value or after it
        text = f"{text[: _MAX_PROBLEM // 2]}...{text[-_MAX_PROBLEM // 2 :]}"
    return UsageError(f"{place}: {text}")


def load(path: str, text: str | None = None) -> JobFile:
    try:
        text = read_text(path) if text is None else text
        document = parse_toml(text, path)
    except UnreadableFileError as error:
        raise UsageError(str(error)) from error
    return _Reader(path, text).read(document)


class _Reader:
    def __init__(self, path: str, text: str) -> None:
        self._path, self._text = path, text
        self._job = JobFile(text)
        self._keys: tuple[str, ...] = ()
        self._gated_ranks = 0
        # The TOML parser keeps no positions, so each word that looks like a key is noted with its lines.
        self._lines: dict[str, list[int]] = {}
        for number, line in enumerate(text.split("\n"), 1):
            for key in re.findall(_KEY, " ".join(line.split())):
                self._lines.setdefault(key, []).append(number)

    def read(self, document: dict[str, Any]) -> JobFile:
        try:
            # The format comes first, since a newer one may have keys that are unknown here.
            for key in sorted(document, key=lambda key: key != "format"):
                self._keys = (key,)
                self._read_key(key.replace("-", "_"), document[key])
        except ValueError as error:
            raise usage_error(self._place(), error) from error
        job = self._job
        runs_a_file = not any(
            job.options.get(key, [Given(False, "")])[-1].value for key in ("module", "no_python")
        )
        if job.script and (runs_a_file or os.sep in job.script):
            job.script = self._beside_the_file(job.script)
        return job

    def _read_key(self, key: str, value: Any) -> None:
        if key == "format":
            if str(value) != str(FORMAT):
                raise ValueError(f"this rankrun reads format {FORMAT}, not {value!r}")
        elif key == "script":
            self._job.script = values.nonempty(_text(value))
        elif key == "args":
            if not isinstance(value, list):
                raise ValueError('expected a list, such as ["--lr", "0.1"]')
            self._job.arguments = tuple(map(_text, value))
        elif key in ("flags", "env"):
            if not isinstance(value, dict):
                raise ValueError(f"expected a table, headed [{key}]")
            if len(value) > MAX_TABLE_ENTRIES:
                raise ValueError(f"the table has more than the limit of {MAX_TABLE_ENTRIES:,} entries")
            for name, entry in value.items():
                self._keys = (key, name)
                (self._read_flag if key == "flags" else self._read_variable)(name, entry)
        elif key in self._job.options:
            raise ValueError("this key is given twice, with - and with _")
        elif key in _OPTIONS:
            self._read_option(_OPTIONS[key], value)
        else:
            names = [*_OWN_KEYS, *(o.key if "_" in self._keys[0] else o.name for o in _OPTIONS.values())]
            hint = "; options go at the top, above any table" if isinstance(value, dict) else ""
            raise ValueError(f"unknown key{did_you_mean(key, names) or hint}")

    def _read_option(self, option: Option, value: Any) -> None:
        if isinstance(value, bool) != (option.kind == "switch") and option.metavar != "on|off":
            wanted = "true or false" if option.kind == "switch" else "a number or text"
            raise ValueError(f"expected {wanted}, not {json.dumps(value, default=str)}")
        if isinstance(value, list) and option.key in ("hosts", "lora_targets"):
            value = ",".join(map(_text, value))
        elif isinstance(value, list) and option.key in _LISTS:
            value = ",".join(_text(item).replace(",", ",,") for item in value)
        texts = [
            _text(item) for item in (value if isinstance(value, list) and option.kind == "many" else [value])
        ]
        if len(texts) > MAX_OPTION_VALUES:
            raise ValueError(f"the list is longer than the limit of {MAX_OPTION_VALUES} values")
        if option.key not in ("hosts", *_LISTS) and any(len(text) > MAX_OPTION_LENGTH for text in texts):
            raise ValueError(f"the value is longer than the limit of {MAX_OPTION_LENGTH:,} characters")
        is_path = option.kind == "path" or option.metavar in ("FILE", "DIR")
        if is_path and not (option.key == "model" and self._is_hub_name(texts[0])):
            texts = [self._beside_the_file(values.nonempty(text)) for text in texts]
        self._job.options[option.key] = [Given(option.parse(text), self._place()) for text in texts]

    def _read_flag(self, written: str, entry: Any) -> None:
        name = flagset.parse_name(written)
        if name in self._job.flags:
            raise ValueError("this flag is declared twice; case and dashes make no difference")
        if _OPTIONS.get(name) in NODES:
            self._job.notes.append(
                f"{self._place()} is a feature flag; to set the option, move it above [flags]"
            )
        table = entry if isinstance(entry, dict) else {"value": entry}
        for key in table.keys() - {"value", "ranks"}:
            raise ValueError(
                f"unknown key {key}{did_you_mean(key, ('value', 'ranks')) or '; use value and ranks'}"
            )
        value, ranks = table.get("value", True), table.get("ranks", "all")
        _text(value)
        ranks = ",".join(map(_text, ranks)) if isinstance(ranks, list) else _text(ranks)
        gate = values.gate(f"{name}={ranks}")[1]
        self._gated_ranks += len(gate or ())
        if self._gated_ranks > MAX_GATED_RANKS:
            raise ValueError(f"the gates together name more than the limit of {MAX_GATED_RANKS:,} ranks")
        self._job.flags[name] = Flag(name, value, gate)

    def _read_variable(self, name: str, value: Any) -> None:
        given = Given(values.variable(f"{name}={_text(value)}"), self._place())
        self._job.options.setdefault("env", []).append(given)

    def _is_hub_name(self, text: str) -> bool:
        return bool(_HUB_NAME.fullmatch(text)) and not os.path.exists(
            self._beside_the_file(text.split("/")[0])
        )

    def _beside_the_file(self, path: str) -> str:
        return os.path.join(os.path.dirname(self._path), os.path.expanduser(path))

    def _place(self) -> str:
        """The file, the line and the key."""
        line = 1
        for key in self._keys:
            lines = self._lines.get(key, [])
            if (index := bisect.bisect_left(lines, line)) < len(lines):
                line = lines[index]
        return f"{self._path}:{line}: {'.'.join(self._keys)[:_MAX_PROBLEM]}"


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError("expected text, a finite number, true or false")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"the text is longer than the limit of {MAX_TEXT_LENGTH >> 10} KiB")
    if "\0" in text:
        raise ValueError("the text holds a NUL character")
    return text
