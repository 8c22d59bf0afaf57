"""How each model_type spells its dimensions, and what transformers assumes where a config is silent."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .config import Config, UncountableError
from .shape import Shape


def _basic(config: Config) -> Shape:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    return Shape(
        layers=config.size("num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=config.size("head_dim", max(1, hidden // heads)),
        intermediate=config.size("intermediate_size"),
        vocabulary=config.size("vocab_size"),
        tied=config.flag("tie_word_embeddings"),
    )


def _biasable(config: Config) -> Shape:
    bias = config.flag("attention_bias")
    return replace(_basic(config), qkv_bias=bias, output_bias=bias)


def _llama(config: Config) -> Shape:
    return replace(_biasable(config), mlp_bias=config.flag("mlp_bias"))


def _qwen2(config: Config) -> Shape:
    return replace(_basic(config), qkv_bias=True)


def _qwen3(config: Config) -> Shape:
    return replace(_biasable(config), qk_norm=True)


def _gemma2(config: Config) -> Shape:
    return replace(_biasable(config), norms=4)


def _gemma3(config: Config) -> Shape:
    return replace(_gemma2(config), qk_norm=True)


def _with_experts(shape: Shape, config: Config, width_key: str) -> Shape:
    if config.size("decoder_sparse_step", 1) != 1 or config.values.get("mlp_only_layers"):
        raise UncountableError(f"{config.file} mixes dense and expert layers, which cannot be counted yet")
    experts = config.size("num_experts" if "num_experts" in config.values else "num_local_experts")
    return replace(
        shape,
        intermediate=0,
        experts=experts,
        router_outputs=experts,
        active_experts=config.size("num_experts_per_tok"),
        expert_intermediate=config.size(width_key),
    )


def _mixtral(config: Config) -> Shape:
    return _with_experts(_basic(config), config, "intermediate_size")


def _qwen2_moe(config: Config) -> Shape:
    shape = _with_experts(_basic(config), config, "moe_intermediate_size")
    if config.values.get("shared_expert_intermediate_size") != 0:
        shape = replace(shape, intermediate=config.size("shared_expert_intermediate_size"))
    return replace(shape, qkv_bias=config.flag("qkv_bias", True), router_outputs=shape.experts + 1)


def _qwen3_moe(config: Config) -> Shape:
    return _with_experts(_qwen3(config), config, "moe_intermediate_size")


def _classic(config: Config) -> Shape:
    """LayerNorm, a two-matrix MLP, a bias on everything, and plain heads whatever the config says."""
    shape = _basic(replace(config, values={**config.values, "num_key_value_heads": None, "head_dim": None}))
    return replace(shape, gated=False, norm_bias=True, qkv_bias=True, output_bias=True, mlp_bias=True)


def _gpt_neox(config: Config) -> Shape:
    bias = config.flag("attention_bias", True)
    return replace(_classic(config), qkv_bias=bias, output_bias=bias)


def _gpt2(config: Config) -> Shape:
    def size(old: str, new: str) -> int:
        return config.size(new if new in config.values else old)

    hidden = size("n_embd", "hidden_size")
    renamed = {
        "hidden_size": hidden,
        "num_hidden_layers": size("n_layer", "num_hidden_layers"),
        "num_attention_heads": size("n_head", "num_attention_heads"),
        "intermediate_size": config.size("n_inner", 4 * hidden),
    }
    shape = _classic(replace(config, values={**config.values, **renamed}))
    return replace(shape, learned_positions=size("n_positions", "max_position_embeddings"))


def _bert(config: Config) -> Shape:
    """The encoder alone: which head it gets is the script's choice."""
    positions = config.size("max_position_embeddings", 512) + config.size("type_vocab_size", 2)
    return replace(_classic(config), has_head=False, learned_positions=positions)


_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}

FAMILIES: dict[str, tuple[Callable[[Config], Shape], dict[str, Any]]] = {
    "bert": (_bert, {}),
    "gemma": (_biasable, {**_TIED, "head_dim": 256, "num_key_value_heads": 16}),
    "gemma2": (_gemma2, _GEMMA),
    "gemma3_text": (_gemma3, {**_GEMMA, "vocab_size": 262208}),
    "gpt2": (_gpt2, {**_TIED, "n_positions": 1024}),
    "gpt_neox": (_gpt_neox, {}),
    "granite": (_llama, {}),
    "llama": (_llama, {}),
    "mistral": (_basic, {"num_key_value_heads": 8}),
    "mixtral": (_mixtral, {"num_key_value_heads": 8}),
    "phi3": (_basic, {}),
    "qwen2": (_qwen2, {"num_key_value_heads": 32}),
    "qwen2_moe": (_qwen2_moe, {"num_key_value_heads": 16}),
    "qwen3": (_qwen3, {"num_key_value_heads": 32, "head_dim": 128}),
    "qwen3_moe": (_qwen3_moe, {"num_key_value_heads": 4}),
    "roberta": (_bert, {}),
    "smollm3": (_llama, {**_TIED, "num_key_value_heads": 4}),
    "xlm-roberta": (_bert, {}),
}


def shape_of(config: Config) -> Shape:
    family = config.text("model_type").strip().lower()
    if not family:
        raise UncountableError(f"{config.file} gives no {config.prefix}model_type")
    if family not in FAMILIES:
        raise UncountableError(f"the model_type {family[:40]!r} in {config.file} cannot be counted yet")
    build, defaults = FAMILIES[family]
    return build(replace(config, values={**defaults, **config.values}))
