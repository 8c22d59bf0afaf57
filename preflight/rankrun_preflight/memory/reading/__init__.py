"""Reads a job's settings from its own arguments, environment variables and config files.

Every launch runs this module. It only looks for names that a known framework uses, and imports the readers
when it finds one.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankrun_preflight.guard import Guard


class ReadingError(ValueError):
    """A config file cannot be read. The message names the file and the cause."""


@dataclass(frozen=True)
class Reading:
    """The settings that one source gave, and where each was found."""

    values: Mapping[str, Any] = field(default_factory=dict)  # fields of Settings, only those that were found
    # where each value, "model" and "preset" were found
    origins: Mapping[str, str] = field(default_factory=dict)
    model: str | None = None  # a path or a hub name, not opened here
    model_config: Mapping[str, Any] | None = None  # MaxText's dimensions, as a Hugging Face config
    preset: str | None = None
    notes: tuple[str, ...] = ()  # settings that could not be read, or that the estimate does not model
    format: str = ""  # of a file that the user named, such as "accelerate"


def merged(*readings: Reading) -> Reading:
    """Combines readings, with earlier ones winning.

    A model's name and its dimensions come from the same one.
    """
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for reading in reversed(readings):
        values.update(reading.values)
        origins.update(reading.origins)
    with_model = next((r for r in readings if r.model or r.model_config), Reading())
    return Reading(
        values,
        origins,
        with_model.model,
        with_model.model_config,
        next((reading.preset for reading in readings if reading.preset), None),
        tuple(dict.fromkeys(note for reading in readings for note in reading.notes)),
    )


# The names that identify a framework, and a first search for them that opens no file.

TRAINER_KEYS = frozenset(
    "per_device_train_batch_size save_strategy eval_strategy evaluation_strategy logging_strategy"
    " use_liger_kernel bf16_full_eval auto_find_batch_size".split()
)
MAXTEXT_KEYS = frozenset(
    "base_emb_dim base_num_decoder_layers global_parameter_scale base_output_directory"
    " ici_fsdp_parallelism ici_tensor_parallelism ici_data_parallelism dcn_data_parallelism".split()
)
# Other JAX code bases use these too, so it takes two of them to identify MaxText.
MAXTEXT_LIKE_KEYS = frozenset(
    "per_device_batch_size max_target_length remat_policy base_config model_name".split()
)
MAXTEXT_SERVING = ("decode", "inference", "maxengine")  # in the names of its scripts that do not train
VLLM_KEYS = frozenset({"gpu_memory_utilization", "max_num_batched_tokens", "max_num_seqs"})
DEEPSPEED_KEYS = frozenset({"zero_optimization", "train_micro_batch_size_per_gpu"})
ACCELERATE_KEYS = frozenset({"distributed_type", "compute_environment"})

FILE_OPTIONS = ("config", "config_file", "accelerate_config")
DEEPSPEED_OPTIONS = ("deepspeed_config", "deepspeed", "deepspeed_config_file", "ds_config")
FILE_SUFFIXES = (".json", ".yaml", ".yml")
_ACCELERATE_VARIABLES = (
    "ACCELERATE_USE_FSDP",
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_MEGATRON_LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG",
    "ACCELERATE_MIXED_PRECISION",
    "ACCELERATE_DYNAMO_BACKEND",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
)
_KNOWN_OPTIONS = TRAINER_KEYS | MAXTEXT_KEYS | VLLM_KEYS | {*FILE_OPTIONS, *DEEPSPEED_OPTIONS}
_KNOWN_OPTIONS |= {"model_name_or_path", "per_device_batch_size"}
_PACKAGES = frozenset({"maxtext", "vllm", "trl"})


def _mentions_a_framework(target: str, arguments: Sequence[str], environ: Mapping[str, str]) -> bool:
    return (
        any(plain_name(argument.partition("=")[0]) in _KNOWN_OPTIONS for argument in arguments)
        or (bool(arguments) and arguments[0].lower().endswith(FILE_SUFFIXES))
        or any(name in environ for name in _ACCELERATE_VARIABLES)
        or not _PACKAGES.isdisjoint(target_parts(target))
        or arguments_file(target) is not None
    )


def plain_name(option: str) -> str:
    return option.lstrip("-").replace("-", "_")


def target_parts(target: str) -> list[str]:
    """The same words for `a/b/c.py` and for the module `a.b.c`."""
    return target.lower().removesuffix(".py").replace("/", ".").split(".")


def is_named_for(target: str, words: Sequence[str]) -> bool:
    """Whether the name of the script, or of its directory, contains one of the words."""
    return any(word in part for part in target_parts(target)[-2:] for word in words)


def arguments_file(target: str) -> str | None:
    """The file `train.args` next to `train.py`, from which HfArgumentParser takes more arguments."""
    path = target.removesuffix(".py") + ".args"
    return path if target.endswith(".py") and os.path.isfile(path) else None


__all__ = ["Reading", "ReadingError", "merged", "read_file", "read_script"]


def read_script(
    target: str | None, arguments: Sequence[str], environ: Mapping[str, str], world_size: int
) -> Reading:
    """The settings in a script's arguments and environment variables. What cannot be read becomes a note."""
    with Guard("the reading of the script's settings") as guard:
        if not _mentions_a_framework(target or "", arguments, environ):
            return Reading()
        from rankrun_preflight.memory.reading.script import read_invocation

        return read_invocation(target or "", arguments, environ, max(world_size, 1))
    # The error's text might quote a secret from a file, which the guard cannot redact.
    return Reading(notes=(f"the script's settings could not be read ({type(guard.error).__name__})",))


def read_file(path: str, world_size: int) -> Reading:
    """The settings in a file of any known format that the user named. Raises ReadingError."""
    from rankrun_preflight.memory.reading.script import read_named_file

    return read_named_file(path, max(world_size, 1))
