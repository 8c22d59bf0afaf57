"""Each job's last good run, so that a failure can show what has changed since."""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rankrun.core.files import keyed_path, write_keyed
from rankrun.runs.settings_snapshot import PARTS, Snapshot, from_format_1, take_snapshot
from rankrun_preflight.compiler_flags import canonical
from rankrun_preflight.findings import Finding
from rankrun_preflight.redaction import HIDDEN_PREFIX, MASK, MASK_PREFIX, digest
from rankrun_preflight.userfiles import read_text

# One JSON file for each job. History is a courtesy: whatever goes wrong with it, there is just none.

FORMAT = 2
_FOLDER = "last-good"
_MAX_BYTES = 16 << 20


class Record(NamedTuple):
    """In `parts`, each value that is not known to be harmless is a hash, salted with `salt`."""

    run_id: str
    time: int
    salt: str
    parts: dict[str, dict[str, str]]
    script_digest: str


def remember(key: str, snapshot: Snapshot, run_id: str, environ: Mapping[str, str]) -> None:
    record = _record_of(snapshot, run_id, int(time.time()))
    document = {
        "format": FORMAT,
        "run_id": record.run_id,
        "time": record.time,
        "salt": record.salt,
        "snapshot": {**record.parts, "script_digest": record.script_digest},
    }
    with contextlib.suppress(OSError, ValueError):
        write_keyed(keyed_path(environ, _FOLDER, key), json.dumps(document, indent=1))


def recall(key: str, present: Snapshot, environ: Mapping[str, str]) -> Record | None:
    """`present` is needed to read a record of format 1."""
    try:
        path = keyed_path(environ, _FOLDER, key)
        if not os.path.isfile(path):
            return None
        document = json.loads(read_text(path, _MAX_BYTES))
        if document["format"] not in (1, FORMAT):
            return None
        parts = {part: document["snapshot"][part] for part in PARTS}
        if not all(isinstance(value, str) for entries in parts.values() for value in entries.values()):
            return None
        time.localtime(document["time"])  # raises for a time that could not be shown
        run_id, when = str(document["run_id"]), int(document["time"])
        script_digest = document["snapshot"]["script_digest"]
        if document["format"] == 1:
            return _record_of(from_format_1(parts, script_digest, present), run_id, when)
        return Record(run_id, when, str(document["salt"]), parts, script_digest)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def _record_of(snapshot: Snapshot, run_id: str, when: int) -> Record:
    salt = os.urandom(16).hex()
    parts = {
        part: {
            snapshot.shown_name(name): snapshot.shown_value(part, name, value, salt)
            for name, value in entries.items()
        }
        for part, entries in snapshot.parts.items()
    }
    return Record(run_id, when, salt, parts, snapshot.script_digest)


# What differs between a run and its job's last good run, likeliest cause first.

_MAX_LINES = 14
_MAX_NAME = 72
_MAX_VALUE = 36
_FRAMEWORK_PACKAGE = (
    r"python|numpy|triton|transformers|accelerate|deepspeed|flax|optax|maxtext"
    r"|(torch|jax|libtpu|nvidia|cuda|rocm|orbax|optimum|flash-attn|transformer-engine|megatron).*|.*neuron.*"
)
_FRAMEWORK_VARIABLE = (
    r"(NCCL|XLA|NEURON|JAX|TORCH|PYTORCH|CUDA|CUDNN|CUBLAS|NVTE|LD_|GLOO|TPU|LIBTPU|PJRT|MEGASCALE|FI_|UCX|OMP_"
    r"|HIP|HSA|RCCL|TF_|PYTHON).*"
)


class _Change(NamedTuple):
    name: str
    before: str | None
    after: str | None


def changes_since_last_good(key: str, snapshot: Snapshot, environ: Mapping[str, str]) -> Finding | None:
    record = recall(key, snapshot, environ)
    groups = _describe(record, snapshot) if record else []
    count = sum(map(len, groups))
    if not record or not count:
        return None
    lines = _one_screen(groups)
    if count > len(lines):
        lines.append(f"and {count - len(lines)} more")
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.time))
    things = "1 thing has" if count == 1 else f"{count} things have"
    headline = f"{things} changed since this job last ran well, on {when} (run {_plain(record.run_id)[:64]})"
    fix = "if the failure is new, undo these changes one at a time, from the top."
    return Finding("changed-since-last-good", "warning", "\n".join([headline, *lines]), fix)


def _describe(old: Record, new: Snapshot) -> list[list[str]]:
    versions = list(_differences("versions", old, new))
    variables = list(_differences("variables", old, new))
    frameworks = [change for change in versions if re.fullmatch(_FRAMEWORK_PACKAGE, change.name)]
    # torch, JAX and NCCL come before the dozen NVIDIA libraries that move with them.
    frameworks.sort(key=lambda change: bool(re.match(r"cuda|nvidia-(?!nccl)", change.name)))
    settings = [change for change in variables if re.fullmatch(_FRAMEWORK_VARIABLE, change.name)]
    compiler_flags = _differences("compiler_flags", old, new, canonical)
    return [
        [_line("version", change, "not installed") for change in frameworks],
        [_line("compiler", change) for change in compiler_flags],
        [_line("flag", change) for change in _differences("flags", old, new)],
        [_line("variable", change) for change in settings],
        [_line("size", change) for change in _differences("sizes", old, new)],
        [_line("argument", change, "not given") for change in _differences("arguments", old, new)],
        ["script    its content"] if old.script_digest != new.script_digest else [],
        [_line("version", change, "not installed") for change in versions if change not in frameworks],
        [_line("variable", change) for change in variables if change not in settings],
    ]


def _differences(
    part: str, old: Record, new: Snapshot, meaning: Callable[[str], str] = str
) -> Iterator[_Change]:
    recorded = old.parts[part]
    present = {name if name in recorded else new.shown_name(name): name for name in new.parts[part]}
    for name in sorted(recorded.keys() | present.keys()):
        before, value = recorded.get(name), new.parts[part].get(present.get(name, name))
        if value is None:
            yield _Change(name, _shown_again(part, name, before or "", old, new), None)
            continue
        # Either form may be on record, since what counts as harmless depends on the release and the run.
        hashes = [f"{prefix}{digest(value, old.salt)}>" for prefix in (MASK_PREFIX, HIDDEN_PREFIX)]
        if before is None or (meaning(before) != meaning(value) and before not in hashes):
            after = new.shown_value(part, present[name], value, old.salt)
            yield _Change(name, before and _shown_again(part, name, before, old, new), after)


def _shown_again(part: str, name: str, recorded: str, old: Record, new: Snapshot) -> str:
    """A value that passed for harmless may be known as a secret by now."""
    return recorded if re.fullmatch(MASK, recorded) else new.shown_value(part, name, recorded, old.salt)


def _one_screen(groups: list[list[str]]) -> list[str]:
    """Groups take lines in turn, so that forty new packages do not hide one new flag."""
    turns = sorted((turn, index) for index, group in enumerate(groups) for turn in range(len(group)))
    return [groups[index][turn] for turn, index in sorted(turns[:_MAX_LINES], key=lambda turn: turn[1])]


def _line(kind: str, change: _Change, absent: str = "not set") -> str:
    values = [value or "" for value in (change.before, change.after)]
    # Long values, such as search paths, are shown from where they part.
    shared = len(os.path.commonprefix(values))  # noqa: RUF071 (by character is meant)
    start = shared - 12 if max(map(len, values)) > _MAX_VALUE else 0
    before, after = (
        absent if value is None else _excerpt(value, start, _MAX_VALUE)
        for value in (change.before, change.after)
    )
    return f"{kind:<9} {_excerpt(change.name, 0, _MAX_NAME)}: {before} -> {after}"


def _excerpt(text: str, start: int, length: int) -> str:
    text = "..." + text[start:] if start > 3 else text
    return _plain(text if len(text) <= length else text[: length - 3] + "...") or '""'


def _plain(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


__all__ = ["Snapshot", "changes_since_last_good", "remember", "take_snapshot"]
