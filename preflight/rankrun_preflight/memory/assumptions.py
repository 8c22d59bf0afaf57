"""Every setting that an answer rests on, and who said it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from .description import Description
from .job import Settings
from .layout import option

GLUE = "\N{NO-BREAK SPACE}"  # keeps an option on the same line as its value
_ALWAYS = ("world_size", "micro_batch", "seq_len", "precision", "attention")
_IN_TRAINING = ("optimizer", "optimizer_step", "activation_checkpointing", "loss")
# These change nothing where only weights can be counted.
_NEED_LAYERS = {"micro_batch", "seq_len", "attention", "activation_checkpointing", "loss", "optimizer_step"}


def assumptions(job: Description) -> list[str]:
    usual, favourable = _relevant(job), asdict(job.favourable.settings)
    groups: dict[str, dict[str, Any]] = {"Given": {}}
    for field, value in {**usual, **job.given}.items():
        groups.setdefault(_source(field, job), {})[field] = value
    kv_cache = ["kv_cache"] if job.model.shape and not job.usual.trains else []
    groups['Assumed for "at least"'] = {
        field: favourable[field]
        for field in dict.fromkeys([*usual, "ep", "lora_rank", *kv_cache])
        if favourable[field] != getattr(job.usual.settings, field)
    }
    return [f"{title}: {as_options(values)}" for title, values in groups.items() if values]


def as_options(values: Mapping[str, Any]) -> str:
    return " ".join(
        option(field) if field == "compile" and value else f"{option(field)}{GLUE}{_typed(value)}"
        for field, value in values.items()
    )


def _relevant(job: Description) -> dict[str, Any]:
    """The settings that bear on this job: the main ones, and any other that is not at its default."""
    setup, shape = job.usual, job.model.shape
    values = asdict(setup.settings)
    fields = {*_ALWAYS, *(field for field, value in values.items() if value != getattr(Settings, field))}
    if setup.trains:
        fields |= {"zero", *_IN_TRAINING}
    else:
        fields -= {"engine", "gradient_precision", *_IN_TRAINING}
    if setup.trains and setup.settings.pp > 1:
        fields.add("grad_accum")
        values["grad_accum"] = setup.micro_batches
    if setup.adapts:
        fields.add("lora_targets")
    if setup.settings.tp > 1:
        fields.add("sequence_parallel")
    else:
        fields.discard("sequence_parallel")
    if setup.framework.compiler:
        fields -= {"optimizer_step", "engine"}
    if shape is None:
        fields -= _NEED_LAYERS
    elif shape.experts:
        fields.add("ep")
    return {field: value for field, value in values.items() if field in fields}


def _source(field: str, job: Description) -> str:
    if field in job.given:
        return "Given"
    if field in job.guessed:
        origin = job.origins.get(field, "")
        is_argument = origin.startswith("-") or not origin
        return "Read from the script's arguments" if is_argument else f"Read from {origin}"
    if job.framework.name and field in job.framework.defaults:
        return f"Default of {job.framework.name}"
    return "Assumed"


def _typed(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return ",".join(value) if isinstance(value, tuple) else str(value)
