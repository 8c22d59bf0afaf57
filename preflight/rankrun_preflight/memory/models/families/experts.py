"""Decoders whose layers are mixtures of experts."""

from dataclasses import replace

from ..config import Config
from ..shape import Experts, Latent, Layer, Mlp
from . import windows
from .family import BIASABLE, PLAIN_HEADS, WINDOW, Family, activation_of, with_attention, with_vectors


def _sparse(config: Config, layer: Layer, width: int, shared_width: int = 0) -> Layer:
    count = config.size("num_experts")
    each = Mlp(width, activation=activation_of(config))
    shared = replace(layer.mlp, width=shared_width) if layer.mlp and shared_width else None
    return replace(
        layer, mlp=shared, experts=Experts(count, min(count, config.size("num_experts_per_tok", 1)), each)
    )


def _every_layer(config: Config, layer: Layer, index: int) -> Layer:
    return _sparse(config, layer, config.size("intermediate_size"))


def _qwen3(config: Config, layer: Layer, index: int, shared_width: int = 0) -> Layer:
    is_dense = index in config.items("mlp_only_layers") or (index + 1) % config.size("decoder_sparse_step", 1)
    if is_dense or config.get("num_experts") == 0:
        return layer
    return _sparse(config, layer, config.size("moe_intermediate_size"), shared_width)


def _qwen2(config: Config, layer: Layer, index: int) -> Layer:
    layer = _qwen3(config, layer, index, config.size("shared_expert_intermediate_size", least=0))
    return with_vectors(layer, layer.hidden) if layer.experts else layer  # the shared expert's gate


def _after_dense_layers(config: Config, layer: Layer, index: int) -> Layer:
    if index < config.count("first_k_dense_replace"):
        return layer
    width = config.size("moe_intermediate_size")
    return _sparse(config, layer, width, width * config.count("n_shared_experts"))


def _deepseek(config: Config, layer: Layer, index: int) -> Layer:
    latent = Latent(
        config.count("q_lora_rank"),
        *(config.size(name) for name in ("kv_lora_rank", "qk_rope_head_dim", "v_head_dim")),
    )
    layer = with_attention(layer, head_dim=config.size("qk_nope_head_dim") + latent.rope_dim, latent=latent)
    layer = with_vectors(layer, latent.query_rank + latent.kv_rank)
    return _after_dense_layers(config, layer, index)


def _gpt_oss(config: Config, layer: Layer, index: int) -> Layer:
    count = config.size("num_experts")
    each = Mlp(config.size("intermediate_size"), bias=True, activation="spelled-out")
    experts = Experts(count, min(count, config.size("num_experts_per_tok", 4)), each)
    sinks = layer.attention.heads
    return with_vectors(replace(layer, mlp=None, experts=experts), sinks + count)  # the router has a bias


def _llama4(config: Config, layer: Layer, index: int) -> Layer:
    rotary = windows.is_rotary(config, index)
    qk_norm = rotary and config.flag("use_qk_norm", True)  # it has no weights
    layer = with_attention(layer, rotary=rotary, qk_norm=qk_norm)
    if config.get("moe_layers") is None:
        is_sparse = (index + 1) % config.size("interleave_moe_layer_step", 1) == 0
    else:
        is_sparse = index in config.items("moe_layers")
    if not is_sparse:
        return replace(layer, mlp=Mlp(config.size("intermediate_size_mlp"), activation=activation_of(config)))
    width = config.size("intermediate_size")
    return _sparse(config, layer, width, width)


_LOCAL = {"num_experts": "num_experts num_local_experts"}
_ROUTED = {"num_experts": "num_local_experts n_routed_experts"}
_LATENT = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_DEEPSEEK = Family(names={**_ROUTED, **PLAIN_HEADS}, **BIASABLE, adjust=_deepseek)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK,
    defaults={**_LATENT, "n_shared_experts": 1, "first_k_dense_replace": 3, "num_experts_per_tok": 8},
)
_QWEN3 = Family(
    {**WINDOW, "num_key_value_heads": 4, "num_experts_per_tok": 8},
    _LOCAL,
    **BIASABLE,
    qk_norm=True,
    slides=windows.if_switched_on,
    adjust=_qwen3,
)

FAMILIES = {
    "deepseek_v2": replace(
        _DEEPSEEK,
        names={**_DEEPSEEK.names, "num_experts": "num_experts n_routed_experts"},
        defaults={**_LATENT, "n_shared_experts": 2},
        mlp_bias="mlp_bias",
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe": Family(
        {
            "num_key_value_heads": 8,
            "n_shared_experts": 1,
            "first_k_dense_replace": 1,
            "num_experts_per_tok": 8,
        },
        _ROUTED,
        qkv_bias="attention_bias",
        qk_norm="use_qk_norm",
        adjust=_after_dense_layers,
    ),
    "gpt_oss": Family(
        {"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True, "sliding_window": 128},
        _LOCAL,
        **BIASABLE,
        norm="rms-fp32",
        slides=windows.all_but_every(2),
        adjust=_gpt_oss,
    ),
    "granitemoe": Family({"num_experts_per_tok": 2}, _LOCAL, **BIASABLE, adjust=_every_layer),
    "llama4_text": Family(
        {"num_key_value_heads": 8, "head_dim": 128, "sliding_window": 8192},
        {**_LOCAL, "sliding_window": "attention_chunk_size"},
        **BIASABLE,
        slides=windows.is_rotary,
        adjust=_llama4,
    ),
    "mixtral": Family(
        {"num_key_value_heads": 8, "num_experts_per_tok": 2},
        _LOCAL,
        slides=windows.every_layer,
        adjust=_every_layer,
    ),
    "olmoe": Family(
        {"num_experts_per_tok": 8},
        {"num_experts": "num_local_experts num_experts"},
        **BIASABLE,
        qk_norm=True,
        qk_norm_for_each_head=True,
        adjust=_every_layer,
    ),
    "qwen2_moe": Family(
        {**WINDOW, "num_key_value_heads": 16, "qkv_bias": True, "num_experts_per_tok": 4},
        qkv_bias="qkv_bias",
        slides=windows.alternate_lower_layers,
        adjust=_qwen2,
    ),
    "qwen3_moe": _QWEN3,
    "qwen3_vl_moe_text": replace(
        _QWEN3, defaults={"num_key_value_heads": 16, "num_experts_per_tok": 4}, slides=None
    ),
}
