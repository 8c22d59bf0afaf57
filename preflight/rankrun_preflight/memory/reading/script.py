"""Finds out whose arguments a script takes, and reads them with the files that they name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...redaction import Redactor
from . import signs
from .accelerate import read_accelerate, read_accelerate_variables
from .deepspeed import read_deepspeed, read_deepspeed_option
from .documents import format_of, load_if_telling, regular_text
from .maxtext import read_maxtext
from .options import Options
from .result import Reading, ReadingError, merged
from .trainer import read_trainer, trains, unabbreviated
from .vllm import read_vllm

_TRL_TRAINERS = frozenset({"sft", "dpo", "grpo", "kto", "reward", "rloo"})


def read_invocation(
    target: str, arguments: Sequence[str], environ: Mapping[str, str], world_size: int
) -> Reading:
    reading = _read(target, arguments, environ, world_size)
    scrub = Redactor(environ, arguments).scrub
    origins = {field: scrub(origin) for field, origin in reading.origins.items()}
    if reading.model and "://" in reading.model:  # not a file or a hub name, and it may carry a password
        note = f"the model that {origins.pop('model')} names is remote"
        reading = replace(reading, model=None, notes=(*reading.notes, note))
    return replace(reading, origins=origins, notes=tuple(map(scrub, reading.notes)))


def _read(target: str, arguments: Sequence[str], environ: Mapping[str, str], world_size: int) -> Reading:
    given = Options.of_command_line([*_saved_arguments(target), *arguments])
    first = arguments[0] if arguments else ""
    first_file = first if first.lower().endswith(signs.FILE_SUFFIXES) and "=" not in first else None
    files, unread = _load([first_file, *(given.text(name) for name in signs.FILE_OPTIONS)])
    assignments = Options.of_assignments(arguments)
    if sign := _maxtext_sign(target, assignments, files.get("maxtext")):
        overrides = assignments.over(Options.of_variables(environ, "M_"))
        return read_maxtext(
            first_file and os.path.expanduser(first_file), overrides, target, sign, world_size
        )

    defaults = Options().over(*(files[kind] for kind in ("trainer", "vllm") if kind in files))
    options = given.over(defaults)
    launch = merged(
        read_deepspeed(files.get("deepspeed", Options()), world_size),
        read_accelerate_variables(environ, world_size),
        read_accelerate(files.get("accelerate", Options()), world_size),
        unread,
    )
    parts = signs.target_parts(target)
    if trains(options) or ("trl" in parts and not _TRL_TRAINERS.isdisjoint((parts[-1], first))):
        return read_trainer(unabbreviated(given).over(defaults), target, launch, world_size)
    if "vllm" in parts and first == "serve":
        served = arguments[1] if len(arguments) > 1 and not arguments[1].startswith("-") else None
        return merged(read_vllm(options, "vllm serve", served), unread)
    if "vllm" in parts and parts[-1] in ("api_server", "run_batch"):
        return merged(read_vllm(options, "the script's name"), unread)
    if sign := options.origin(*sorted(signs.VLLM)):
        return merged(read_vllm(options, sign), unread)
    return merged(
        *(read_deepspeed_option(options, name, world_size) for name in signs.DEEPSPEED_OPTIONS), launch
    )


def _saved_arguments(target: str) -> list[str]:
    path = signs.arguments_file(target)
    try:
        return regular_text(path).split() if path else []
    except ReadingError:
        return []


def _load(paths: Sequence[str | None]) -> tuple[dict[str, Options], Reading]:
    """The files of a known format, and notes on those that looked like one but could not be read."""
    files: dict[str, Options] = {}
    notes = []
    for path in filter(None, paths):
        try:
            options = load_if_telling(os.path.expanduser(path))
        except ReadingError as error:
            notes.append(str(error))
        else:
            if kind := format_of(options.names):
                files.setdefault(kind, options)
    return files, Reading(notes=tuple(notes))


def _maxtext_sign(target: str, assignments: Options, file: Options | None) -> str | None:
    parts = signs.target_parts(target)
    if "maxtext" in parts and not signs.is_named_for(target, ("train", *signs.MAXTEXT_SERVING)):
        return None  # its converters and tools take the same configs
    if file:
        return file.origin(*file.names)
    if format_of(assignments.names) == "maxtext":
        return assignments.origin(*sorted(assignments.names & (signs.MAXTEXT | signs.MAXTEXT_LIKE)))
    # A folder of that name is no proof: any script may be kept in one.
    return "the script's name" if "maxtext" in parts and (assignments or "/" not in target) else None
