"""PEFT's adapters and bitsandbytes' frozen weights, as training scripts spell them."""

from rankrun_preflight.memory.settings import LORA_TARGETS

from .reader import Reader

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


def take_lora(reader: Reader, needs_switch: bool) -> None:
    """TRL ignores a rank without `--use_peft`; other scripts have no switch."""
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
        reader.notes.append(f"LoRA's rank is not given, and is taken as {_TRL_RANK}")
    modules = reader.options.words(*_TARGETS)
    found = {target for module in modules for target in _MODULES.get(module, ())}
    reader.set("lora_targets", tuple(t for t in LORA_TARGETS if t in found) or None, *_TARGETS)
    if any(module not in _MODULES for module in modules):
        reader.note_on(_TARGETS, "names modules that are not counted")
    reader.note_unmodelled("lora_modules_to_save", "lora_target_parameters", "use_dora")
