"""Finds out which framework a script's arguments or a named file belong to, and calls its reader."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankrun_preflight.memory import reading as signs
from rankrun_preflight.memory.reading import Reading, ReadingError, merged
from rankrun_preflight.memory.reading.engines import (
    read_accelerate,
    read_accelerate_variables,
    read_deepspeed,
    read_deepspeed_option,
)
from rankrun_preflight.memory.reading.maxtext import read_maxtext
from rankrun_preflight.memory.reading.options import (
    DTYPES,
    Options,
    Reader,
    format_of,
    load_file,
    load_if_recognised,
    read_regular_file,
)
from rankrun_preflight.memory.reading.trainer import read_trainer, trains, unabbreviated
from rankrun_preflight.redaction import Redactor

_TRL_TRAINERS = frozenset({"sft", "dpo", "grpo", "kto", "reward", "rloo"})


def read_invocation(
    target: str, arguments: Sequence[str], environ: Mapping[str, str], world_size: int
) -> Reading:
    """The settings in a script's arguments and in the files that they name, with secrets removed."""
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
    if evidence := _maxtext_evidence(target, assignments, files.get("maxtext")):
        overrides = assignments.over(Options.of_variables(environ, "M_"))
        return read_maxtext(
            first_file and os.path.expanduser(first_file), overrides, target, evidence, world_size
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
    if evidence := options.origin(*sorted(signs.VLLM_KEYS)):
        return merged(read_vllm(options, evidence), unread)
    return merged(
        *(read_deepspeed_option(options, name, world_size) for name in signs.DEEPSPEED_OPTIONS), launch
    )


def _saved_arguments(target: str) -> list[str]:
    path = signs.arguments_file(target)
    try:
        return read_regular_file(path).split() if path else []
    except ReadingError:
        return []


def _load(paths: Sequence[str | None]) -> tuple[dict[str, Options], Reading]:
    """The files of a known format, and notes on those that looked like one but could not be read."""
    files: dict[str, Options] = {}
    notes = []
    for path in filter(None, paths):
        try:
            options = load_if_recognised(os.path.expanduser(path))
        except ReadingError as error:
            notes.append(str(error))
        else:
            if kind := format_of(options.names):
                files.setdefault(kind, options)
    return files, Reading(notes=tuple(notes))


def _maxtext_evidence(target: str, assignments: Options, file: Options | None) -> str | None:
    """The option or file which shows that the job is MaxText; None if nothing does."""
    parts = signs.target_parts(target)
    if "maxtext" in parts and not signs.is_named_for(target, ("train", *signs.MAXTEXT_SERVING)):
        return None  # its converters and tools take the same configs
    if file:
        return file.origin(*file.names)
    if format_of(assignments.names) == "maxtext":
        return assignments.origin(*sorted(assignments.names & (signs.MAXTEXT_KEYS | signs.MAXTEXT_LIKE_KEYS)))
    # A directory of that name is no proof, since any script may be kept in one.
    return "the script's name" if "maxtext" in parts and (assignments or "/" not in target) else None


# Too common to identify a framework among a script's arguments, but enough in a file that the user named.
_AMBIGUOUS_KEYS = {
    "accelerate": "mixed_precision num_processes use_fsdp use_deepspeed",
    "deepspeed": "train_batch_size bf16.enabled fp16.enabled optimizer.type",
    "maxtext": "base_config per_device_batch_size remat_policy",
    "trainer": "gradient_accumulation_steps gradient_checkpointing activation_checkpointing optim bf16 fp16"
    " fsdp deepspeed use_peft",
    "vllm": "max_model_len tensor_parallel_size kv_cache_dtype",
}


def read_named_file(path: str, world_size: int) -> Reading:
    """The settings in a file given to --settings-from. Whatever is wrong with it raises ReadingError."""
    path = os.path.expanduser(path)
    name = os.path.basename(path)
    options = load_file(path)
    kind = format_of(options.names) or next(
        (kind for kind, names in _AMBIGUOUS_KEYS.items() if options.has(*names.split())), None
    )
    if kind == "accelerate":
        return replace(read_accelerate(options, world_size), format=kind)
    if kind == "deepspeed":
        return replace(read_deepspeed(options, world_size), format=kind)
    if kind == "trainer":
        return read_trainer(options, "", Reading(), world_size)
    if kind == "maxtext":
        return read_maxtext(path, Options(), "", name, world_size)
    if kind == "vllm":
        return read_vllm(options, name)
    hint = "; it looks like a model's config, which --model takes" if options.has("model_type") else ""
    raise ReadingError(f"{path} is not a DeepSpeed, accelerate, HF Trainer, MaxText or vLLM config{hint}")


# The arguments of vLLM's server and engine.

_TP = ("tensor_parallel_size", "tp")
_PP = ("pipeline_parallel_size", "pp")
_DP = ("data_parallel_size", "dp")
# GPTQ and bitsandbytes have 8-bit forms too, which only the checkpoint shows.
_QUANTIZATIONS = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "ptpc_fp8", "modelopt"), "fp8"),
    **dict.fromkeys(("experts_int8", "tpu_int8"), "int8"),
    **dict.fromkeys(
        "awq awq_marlin gptq gptq_marlin marlin bitsandbytes mxfp4 modelopt_fp4 moe_wna16".split(), "int4"
    ),
    "none": "none",
}
_SHORT_NUMBER = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])")
_MULTIPLES = {"k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}


def read_vllm(options: Options, evidence: str, served: str | None = None) -> Reading:
    """vLLM's settings. `evidence` identified the job as vLLM, and `served` is the word after `vllm serve`."""
    reader = Reader(options)
    reader.values["workload"] = "inference"
    reader.origins.update(workload=evidence, preset=evidence)
    _take_vllm_layout(reader)
    _take_tokens(reader, "seq_len", "max_model_len")
    _take_tokens(reader, "prefill_tokens", "max_num_batched_tokens")
    reader.take_count("max_sequences", "max_num_seqs")
    fraction = reader.number("gpu_memory_utilization")
    if fraction is not None and not 0 < fraction <= 1:
        reader.note_on("gpu_memory_utilization", "is not between 0 and 1")
    else:
        reader.set("memory_fraction", fraction, "gpu_memory_utilization")
    reader.take_choice("precision", DTYPES, "dtype")
    reader.take_choice("quantization", _QUANTIZATIONS, "quantization", "q")
    cache = reader.word("kv_cache_dtype") or ""
    if cache.startswith("fp8"):
        reader.set("kv_cache", "fp8", "kv_cache_dtype")
    elif cache and cache not in DTYPES:
        reader.note_unmodelled("kv_cache_dtype")
    reader.note_unmodelled("cpu_offload_gb", "kv_cache_memory_bytes", "speculative_config", "enable_lora")
    if model := served or options.text("model"):
        reader.origins["model"] = evidence if served else options.origin("model")
    return reader.reading(model=model, preset="vllm")


def _take_vllm_layout(reader: Reader) -> None:
    """Reads the parallel degrees. vLLM starts its own workers, so they also give the world size."""
    reader.take_count("tp", *_TP)
    reader.take_count("pp", *_PP)
    stage = reader.values.get("tp", 1) * (reader.count(*_DP) or 1)
    if reader.options.has(*_TP, *_PP, *_DP):
        reader.set("world_size", stage * reader.values.get("pp", 1), *_TP, *_PP, *_DP)
    if reader.flag("enable_expert_parallel", "ep") and (replicas := reader.count(*_DP)):
        reader.set("ep", replicas, "enable_expert_parallel", "ep")  # TP has split the experts already


def _take_tokens(reader: Reader, field: str, name: str) -> None:
    """Reads a number of tokens. vLLM reads 32k as 32,000 and 32K as 32,768."""
    if short := _SHORT_NUMBER.fullmatch(reader.options.text(name) or ""):
        reader.set(field, round(float(short[1]) * _MULTIPLES[short[2]]) or None, name)
    else:
        reader.take_count(field, name)
