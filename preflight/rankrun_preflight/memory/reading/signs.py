"""The names that give a framework away, and a first look for them that opens no file."""

import os
from collections.abc import Mapping, Sequence

TRAINER = frozenset(
    "per_device_train_batch_size save_strategy eval_strategy evaluation_strategy logging_strategy"
    " use_liger_kernel bf16_full_eval auto_find_batch_size".split()
)
MAXTEXT = frozenset(
    "base_emb_dim base_num_decoder_layers global_parameter_scale base_output_directory"
    " ici_fsdp_parallelism ici_tensor_parallelism ici_data_parallelism dcn_data_parallelism".split()
)
# Other JAX code bases have borrowed these, so it takes two.
MAXTEXT_LIKE = frozenset(
    "per_device_batch_size max_target_length remat_policy base_config model_name".split()
)
MAXTEXT_SERVING = ("decode", "inference", "maxengine")  # in the names of its scripts that do not train
VLLM = frozenset({"gpu_memory_utilization", "max_num_batched_tokens", "max_num_seqs"})
DEEPSPEED = frozenset({"zero_optimization", "train_micro_batch_size_per_gpu"})
ACCELERATE = frozenset({"distributed_type", "compute_environment"})

FILE_OPTIONS = ("config", "config_file", "accelerate_config")
DEEPSPEED_OPTIONS = ("deepspeed_config", "deepspeed", "deepspeed_config_file", "ds_config")
FILE_SUFFIXES = (".json", ".yaml", ".yml")
ACCELERATE_VARIABLES = (
    "ACCELERATE_USE_FSDP",
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_MEGATRON_LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG",
    "ACCELERATE_MIXED_PRECISION",
    "ACCELERATE_DYNAMO_BACKEND",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
)
_TELLING = TRAINER | MAXTEXT | VLLM | {*FILE_OPTIONS, *DEEPSPEED_OPTIONS}
_TELLING |= {"model_name_or_path", "per_device_batch_size"}
_PACKAGES = frozenset({"maxtext", "vllm", "trl"})


def worth_reading(target: str, arguments: Sequence[str], environ: Mapping[str, str]) -> bool:
    return (
        any(plain_name(argument.partition("=")[0]) in _TELLING for argument in arguments)
        or (bool(arguments) and arguments[0].lower().endswith(FILE_SUFFIXES))
        or any(name in environ for name in ACCELERATE_VARIABLES)
        or not _PACKAGES.isdisjoint(target_parts(target))
        or arguments_file(target) is not None
    )


def plain_name(option: str) -> str:
    return option.lstrip("-").replace("-", "_")


def target_parts(target: str) -> list[str]:
    """The same words for `a/b/c.py` and for the module `a.b.c`."""
    return target.lower().removesuffix(".py").replace("/", ".").split(".")


def is_named_for(target: str, words: Sequence[str]) -> bool:
    """Whether the name of the script, or of its folder, holds one of the words."""
    return any(word in part for part in target_parts(target)[-2:] for word in words)


def arguments_file(target: str) -> str | None:
    """HfArgumentParser takes further arguments from `train.args` beside `train.py`."""
    path = target.removesuffix(".py") + ".args"
    return path if target.endswith(".py") and os.path.isfile(path) else None
