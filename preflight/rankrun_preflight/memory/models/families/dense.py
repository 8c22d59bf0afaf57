"""Dense decoders that descend from Llama."""

from dataclasses import replace

from ..config import Config
from ..shape import Layer
from . import windows
from .family import BIASABLE, TIED, WINDOW, Family, with_attention


def _some_without_positions(config: Config, layer: Layer, index: int) -> Layer:
    return with_attention(layer, rotary=windows.is_rotary(config, index))


def _rotary_only_in_windows(config: Config, layer: Layer, index: int) -> Layer:
    return with_attention(layer, rotary=layer.attention.window > 0)


_LLAMA = Family(**BIASABLE, mlp_bias="mlp_bias")
_MISTRAL = Family({**WINDOW, "num_key_value_heads": 8}, slides=windows.every_layer)
_QWEN2 = Family({**WINDOW, "num_key_value_heads": 32}, qkv_bias=True, slides=windows.upper_layers)
_QWEN3 = Family({**_QWEN2.defaults, "head_dim": 128}, **BIASABLE, qk_norm=True, slides=windows.upper_layers)
_GEMMA = Family({**TIED, "head_dim": 256, "num_key_value_heads": 16}, **BIASABLE, norm="rms-fp32")
_GEMMA2 = replace(
    _GEMMA,
    defaults={**_GEMMA.defaults, **WINDOW, "num_attention_heads": 8, "num_key_value_heads": 4},
    names={"hidden_act": "hidden_activation"},
    norms=4,
)
_OLMO2 = Family(WINDOW, **BIASABLE, norm="rms-fp32", qk_norm=True, qk_norm_for_each_head=True)
# Cohere's norm subtracts the mean, but it is spelled out in fp32 and has no bias, like Gemma's.
_COHERE = Family({**TIED, **WINDOW}, **BIASABLE, norm="rms-fp32", norms=1, parallel=True)

FAMILIES = {
    "cohere": replace(_COHERE, qk_norm="use_qk_norm", qk_norm_for_each_head=True),
    "cohere2": replace(
        _COHERE, names={"head_dim": ""}, slides=windows.all_but_every(4), adjust=_rotary_only_in_windows
    ),
    "gemma": _GEMMA,
    "gemma2": replace(
        _GEMMA2, defaults={**_GEMMA2.defaults, "final_logit_softcapping": 30}, slides=windows.all_but_every(2)
    ),
    "gemma3_text": replace(
        _GEMMA2,
        defaults={**_GEMMA2.defaults, "vocab_size": 262208},
        qk_norm=True,
        slides=windows.all_but_every(6),
    ),
    "glm4": Family(
        {"num_key_value_heads": 2, "head_dim": 128, "attention_bias": True},
        qkv_bias="attention_bias",
        norms=4,
    ),
    "granite": _LLAMA,
    "llama": _LLAMA,
    "ministral": _MISTRAL,
    "ministral3": replace(_MISTRAL, defaults={"num_key_value_heads": 8, "head_dim": 128}),
    "mistral": _MISTRAL,
    "olmo2": _OLMO2,
    "olmo3": replace(_OLMO2, slides=windows.all_but_every(4)),
    "phi3": Family(
        names={"residual_dropout": "resid_pdrop"}, one_projection=True, slides=windows.every_layer
    ),
    "qwen2": _QWEN2,
    "qwen2_5_vl_text": replace(_QWEN2, defaults={**WINDOW, "num_key_value_heads": 8}, names={"head_dim": ""}),
    "qwen2_vl_text": replace(_QWEN2, defaults={**WINDOW, "num_key_value_heads": 8}, names={"head_dim": ""}),
    "qwen3": _QWEN3,
    "qwen3_vl_text": replace(_QWEN3, slides=None),
    "smollm3": replace(
        _LLAMA,
        defaults={**TIED, "num_key_value_heads": 4},
        slides=windows.layers_without_positions,
        adjust=_some_without_positions,
    ),
}
