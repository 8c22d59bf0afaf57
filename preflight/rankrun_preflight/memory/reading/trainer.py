"""The arguments of the Hugging Face Trainer, and of TRL and optimum-neuron, which extend them."""

import re

from rankrun_preflight.memory import reading
from rankrun_preflight.memory.reading import Reading, ReadingError, merged
from rankrun_preflight.memory.reading.engines import STRATEGIES, read_deepspeed_option, read_fsdp, read_mesh
from rankrun_preflight.memory.reading.options import DTYPES, Options, Reader, nested_options
from rankrun_preflight.memory.settings import LORA_TARGETS

_MODEL = ("model_name_or_path", "model_id", "model_name", "config_name")
_BATCH = "per_device_train_batch_size"
_LENGTH = (
    "block_size",
    "max_seq_length",
    "max_length",
    "model_max_length",
    "cutoff_len",
    "max_source_length",
)
_DTYPE = ("dtype", "torch_dtype", "model_init_kwargs.dtype", "model_init_kwargs.torch_dtype")
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
_TRAINING = frozenset(
    f"{_BATCH} do_train learning_rate num_train_epochs max_steps gradient_accumulation_steps optim fsdp"
    " gradient_checkpointing activation_checkpointing use_peft".split()
)
# transformers' examples without a Trainer have these options, and also borrow the Trainer's.
_HAND_WRITTEN_LOOP = frozenset(
    {"num_warmup_steps", "max_train_steps", "checkpointing_steps", "with_tracking"}
)
_NEURON = frozenset(
    "zero_1 tensor_parallel_size pipeline_parallel_size disable_sequence_parallel kv_size_multiplier"
    " pipeline_parallel_num_microbatches use_xser num_local_ranks_per_step".split()
)
_TRL = frozenset({"use_peft", "dataset_text_field", "activation_offloading", "assistant_only_loss"})
_SECOND_MODEL = ("num_generations", "ref_model_name_or_path", "reward_model_path")
_PREFERENCE_METHODS = re.compile(r"(?<![a-z])(dpo|grpo|kto|ppo|rloo)(?![a-z])[^/]*$")
# argparse accepts any unambiguous prefix of a name. These are the shortest such prefixes.
_ABBREVIATIONS = {
    "per_device_t": _BATCH,
    "gradient_a": "gradient_accumulation_steps",
    "model_n": "model_name_or_path",
    "max_seq": "max_seq_length",
    "attn_i": "attn_implementation",
    "use_li": "use_liger_kernel",
}
# For each optimizer, one with the same state, and how it steps. bitsandbytes' kernels work in place.
_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "schedule_free_adamw", "schedule_free_radam"), ("adamw", "foreach")),
    **dict.fromkeys(("adamw_hf", "adamw_torch_xla", "stable_adamw", "adamw_anyprecision"), ("adamw", "loop")),
    **dict.fromkeys(
        ("adamw_torch_fused", "adamw_apex_fused", "adamw_torch_npu_fused", "paged_adamw_32bit"),
        ("adamw", "fused"),
    ),
    **dict.fromkeys(
        ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit"), ("adam-8bit", "fused")
    ),
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), ("lion", "fused")),
    **dict.fromkeys(("adagrad", "rmsprop", "schedule_free_sgd"), ("sgd-momentum", "foreach")),
    **dict.fromkeys(("rmsprop_bnb", "rmsprop_bnb_32bit"), ("sgd-momentum", "fused")),
    "adafactor": ("adafactor", "loop"),
    "sgd": ("sgd", "foreach"),
    "lomo": ("sgd", "in-backward"),
    "adalomo": ("adafactor", "in-backward"),
}
_LIKE_8_BIT_ADAM = frozenset(
    "adamw_torch_4bit lion_8bit paged_lion_8bit rmsprop_bnb_8bit ademamix_8bit paged_ademamix_8bit".split()
)


def unabbreviated(options: Options) -> Options:
    def whole(name: str) -> str:
        for start, full in _ABBREVIATIONS.items():
            if name.startswith(start) and full.startswith(name) and full not in options.names:
                return full
        return name

    return options.renamed(whole)


def trains(options: Options) -> bool:
    """Whether these are a training script's options. Scripts that only evaluate take a model's name too."""
    if options.names & _TRAINING:
        return bool(options.names & reading.TRAINER_KEYS) or options.has("model_name_or_path")
    return bool(options.names & reading.TRAINER_KEYS) and not options.has("do_eval", "do_predict")


def read_trainer(options: Options, target: str, launch: Reading, world_size: int) -> Reading:
    """The Trainer's settings. They override `launch`, which holds accelerate's."""
    reader = Reader(options)
    is_trl = "trl" in reading.target_parts(target) or bool(options.names & _TRL)
    preset = _take_preset(reader, target)
    engine = merged(
        *(read_deepspeed_option(options, name, world_size) for name in reading.DEEPSPEED_OPTIONS),
        read_mesh(_nested(reader, "parallelism_config")),
        _read_fsdp(reader, launch, world_size),
    )
    outer = merged(engine, launch)
    reader.take_count("micro_batch", _BATCH)
    reader.take_count("grad_accum", "gradient_accumulation_steps")
    reader.take_count("seq_len", *_LENGTH)
    _take_precision(reader, outer, preset == "optimum-neuron")
    if "optimizer" not in outer.values:  # DeepSpeed builds its own when its config has one
        _take_optimizer(reader)
    _take_checkpointing(reader, outer)
    _take_kernels(reader)
    _take_lora(reader, needs_switch=is_trl)
    _take_neuron_layout(reader)
    reader.note_unmodelled("auto_find_batch_size")
    if is_trl and not options.has(*_CHECKPOINTING):
        reader.notes.append("recent versions of TRL checkpoint activations by default, which is not assumed")
    if options.has(*_SECOND_MODEL) or _PREFERENCE_METHODS.search(target):
        reader.notes.append("a reference or reward model, paired sequences and generation are not counted")
    if model := options.text(*_MODEL):
        reader.origins["model"] = options.origin(*_MODEL)
    return merged(reader.reading(model=model, preset=preset), outer)


def _take_preset(reader: Reader, target: str) -> str | None:
    names = reader.options.names
    trainer_options = names & reading.TRAINER_KEYS or names & {"do_train", "use_peft", "zero_1"}
    if "no_trainer" in target or names & _HAND_WRITTEN_LOOP:
        return None
    if not trainer_options and "trl" not in reading.target_parts(target):
        return None
    reader.origins["preset"] = reader.options.origin(*sorted(names & _NEURON or trainer_options)) or "TRL"
    return "optimum-neuron" if names & _NEURON else "hf-trainer"


def _nested(reader: Reader, *names: str) -> Options:
    try:
        return Options().over(*(nested_options(reader.options, name) for name in names))
    except ReadingError as error:
        reader.notes.append(str(error))
        return Options()


def _read_fsdp(reader: Reader, launch: Reading, world_size: int) -> Reading:
    switch = reader.options.entry("fsdp")
    if switch is None or reader.switched_off("fsdp"):
        return Reading()
    config = _nested(reader, "fsdp_config").without_prefix("fsdp_")
    words = reader.options.words("fsdp")
    strategy = next((word for word in words if "shard" in word and word in STRATEGIES), None)
    implied = {"enabled": switch}
    if strategy:
        implied["sharding_strategy"] = switch._replace(value=strategy)
    if "offload" in words:
        implied["cpu_offload"] = switch._replace(value=True)
    needs_fsdp1 = strategy not in (None, "full_shard", "shard_grad_op")
    version = 1 if needs_fsdp1 or launch.values.get("engine") == "fsdp1" else 2
    stated = needs_fsdp1 or config.has("version") or "engine" in launch.values
    if not stated and not Reader(config).switched_on("xla"):
        reader.note_on("fsdp", "is assumed to be FSDP 2, the default of recent Trainers")
    return read_fsdp(config.over(Options(implied)), version, world_size)


def _take_precision(reader: Reader, outer: Reading, on_neuron: bool) -> None:
    """Reads the precision. `--bf16` only turns on autocast, so the state keeps the dtype of loading."""
    loaded = reader.choice(DTYPES, *_DTYPE)
    cast = next((name for name in ("bf16", "fp16") if reader.flag(name)), None)
    casts = cast or outer.values.get("precision", "").endswith("-mixed")
    # Engines and Neuron keep fp32 master weights, whatever dtype was loaded.
    keeps_masters = "engine" in outer.values or on_neuron
    if on_neuron and cast and any(map(reader.switched_off, ("zero_1", "optimizer_use_master_weights"))):
        reader.set("precision", cast, cast)
    elif loaded in ("bf16", "fp16") and not (casts and keeps_masters):
        reader.set("precision", loaded, *_DTYPE)
    elif cast and outer.values.get("precision") != cast:  # DeepSpeed can be told to keep no fp32 copies
        reader.set("precision", f"{cast}-mixed", cast)
        if not loaded and not keeps_masters:
            reader.note_on(
                cast, "is assumed to train fp32 weights; a script that loads 16-bit ones needs less"
            )
    elif loaded and not casts:
        reader.set("precision", loaded, *_DTYPE)


def _take_optimizer(reader: Reader) -> None:
    optimizer: tuple[str, str] | None
    if reader.word("optim") in _LIKE_8_BIT_ADAM:
        optimizer = _OPTIMIZERS["adamw_8bit"]
        reader.note_on("optim", "is counted as 8-bit Adam")
    else:
        optimizer = reader.choice(_OPTIMIZERS, "optim")
    if reader.flag("adafactor"):
        optimizer = _OPTIMIZERS["adafactor"]
    if optimizer:
        reader.set("optimizer", optimizer[0], "optim", "adafactor")
        reader.set("optimizer_step", optimizer[1], "optim", "adafactor")
    if (reader.word("optim") or "").startswith("paged_"):
        reader.note_on("optim", "can page its state out to the host, which is not modelled")


def _take_checkpointing(reader: Reader, outer: Reading) -> None:
    field = "activation_checkpointing"
    wanted = reader.flag(*_CHECKPOINTING)
    if wanted:
        details = Reader(_nested(reader, *(f"{name}_kwargs" for name in _CHECKPOINTING)))
        every = details.count("every_n_layers") or 1
        kind = "full"
        if every > 1:
            kind = "alternate"
        elif details.flag("offload"):
            kind = "offload"
        if every > 2:
            details.note_on("every_n_layers", "is taken as 2")
        reader.notes += details.notes
        if outer.values.get(field) != "offload":
            reader.set(field, kind, *_CHECKPOINTING)
    elif wanted is False and field not in outer.values:  # FSDP's own checkpointing replaces the Trainer's
        reader.set(field, "none", *_CHECKPOINTING)
    reader.take_flag(field, "offload", None, "activation_offloading")


def _take_kernels(reader: Reader) -> None:
    names = ("attn_implementation", "model_init_kwargs.attn_implementation")
    if attention := reader.word(*names):
        reader.set("attention", "eager" if attention.endswith("eager") else "flash", *names)
    if reader.word("loss_type") == "chunked_nll":
        reader.set("loss", "chunked", "loss_type")
    if reader.flag("use_liger_kernel", "enable_liger_kernel"):
        kernels = Reader(_nested(reader, "liger_kernel_config"))
        if not kernels.switched_off("fused_linear_cross_entropy"):
            reader.set("loss", "fused", "use_liger_kernel", "enable_liger_kernel")
    reader.take_flag("compile", True, False, "torch_compile")
    if reader.options.has("torch_compile_backend", "torch_compile_mode"):
        reader.set("compile", True, "torch_compile_backend", "torch_compile_mode")


def _take_neuron_layout(reader: Reader) -> None:
    reader.take_count("tp", "tensor_parallel_size", "tp_size")
    reader.take_count("pp", "pipeline_parallel_size")
    reader.take_flag("zero", 1, 0, "zero_1")
    reader.take_flag("sequence_parallel", False, True, "disable_sequence_parallel")
    reader.take_flag("gradient_precision", "fp32", "16-bit", "optimizer_use_fp32_grad_acc")
    batch = reader.values.get("micro_batch")
    if batch and reader.values.get("pp", 1) > 1:
        # The pipeline splits the batch into micro-batches, by default of one sequence.
        cuts = "pipeline_parallel_num_microbatches"
        pieces = reader.count(cuts) or batch
        reader.set("micro_batch", max(batch // pieces, 1), _BATCH)
        reader.set("grad_accum", pieces * reader.values.get("grad_accum", 1), cuts, _BATCH)


# LoRA adapters and bitsandbytes quantisation, as training scripts spell them.

_SWITCHES = ("use_peft", "use_lora", "lora_enable", "use_peft_lora")
_RANKS = ("lora_r", "lora_rank")
_TARGETS = ("lora_target_modules", "lora_target", "target_modules")
_TRL_RANK = 16
_MODULES: dict[str, tuple[str, ...]] = {
    **{f"{target}_proj": (target,) for target in LORA_TARGETS},
    **dict.fromkeys(("all-linear", "all_linear", "all"), LORA_TARGETS),
    **dict.fromkeys(("qkv_proj", "query_key_value", "c_attn", "wqkv", "w_pack"), ("q", "k", "v")),
    **dict.fromkeys(("out_proj", "dense", "o"), ("o",)),
    **dict.fromkeys(("c_fc", "fc1", "dense_h_to_4h", "w3"), ("up",)),
    **dict.fromkeys(("fc2", "dense_4h_to_h", "w2"), ("down",)),
    **dict.fromkeys(("query", "q"), ("q",)),
    **dict.fromkeys(("key", "k"), ("k",)),
    **dict.fromkeys(("value", "v"), ("v",)),
    "w1": ("gate",),
    "gate_up_proj": ("gate", "up"),
    "c_proj": ("o", "down"),
}


def _take_lora(reader: Reader, needs_switch: bool) -> None:
    """Reads LoRA's settings. With `needs_switch`, as in TRL, a rank is ignored without `--use_peft`."""
    reader.take_flag("quantization", "int8", None, "load_in_8bit")
    reader.take_flag("quantization", "int4", None, "load_in_4bit")
    reader.take_choice("quantization", {"4": "int4", "8": "int8"}, "quantization_bit")
    switched = reader.flag(*_SWITCHES)
    if reader.options.has("finetuning_type"):
        switched = reader.word("finetuning_type") == "lora"
    rank = reader.count(*_RANKS)
    if not switched and (switched is False or needs_switch or not rank):
        return
    reader.set("lora_rank", rank or _TRL_RANK, *_RANKS, *_SWITCHES, "finetuning_type")
    if not rank:
        reader.notes.append(f"the LoRA rank is not given, and is assumed to be {_TRL_RANK}")
    modules = reader.options.words(*_TARGETS)
    found = {target for module in modules for target in _MODULES.get(module, ())}
    reader.set("lora_targets", tuple(t for t in LORA_TARGETS if t in found) or None, *_TARGETS)
    if any(module not in _MODULES for module in modules):
        reader.note_on(_TARGETS, "names modules that are not counted")
    reader.note_unmodelled("lora_modules_to_save", "lora_target_parameters", "use_dora")
