"""Decoders that descend from GPT-2: LayerNorm and a two-matrix MLP."""

from dataclasses import replace

from ..config import Config
from ..errors import UncountableError
from ..shape import Layer, Shape
from . import windows
from .family import (
    BIASABLE,
    PLAIN_HEADS,
    TIED,
    Family,
    decoder,
    decoder_head,
    with_cross_attention,
    with_ends,
    with_positions,
)
from .tasks import Task


def _gpt2(family: Family, config: Config, task: Task) -> Shape:
    return with_positions(decoder(family, config, task), config.size("max_position_embeddings"))


def _with_head_bias(family: Family, config: Config, task: Task) -> Shape:
    shape = decoder(family, config, task)
    return with_ends(shape, after=shape.has_head * shape.vocabulary)


def _bloom(family: Family, config: Config, task: Task) -> Shape:
    shape = decoder(family, config, task)
    return with_ends(shape, ahead=family.norm_parameters(shape.hidden))


def _mpt(family: Family, config: Config, task: Task) -> Shape:
    attention = config.section("attn_config") or Config(config.file, {})
    ratio, kind = config.number("expansion_ratio"), attention.text("attn_type")
    if ratio not in (0, 4) or kind not in ("", "multihead_attention"):
        raise UncountableError(f"{config.file} is of an MPT that only its own code builds")
    rate = attention.number("attn_pdrop")
    return decoder(family, config.assuming(attention_dropout=rate, residual_dropout=rate), task)


def _falcon(family: Family, config: Config, task: Task) -> Shape:
    is_new, parallel = config.flag("new_decoder_architecture"), config.flag("parallel_attn", True)
    norms = 1 if parallel and config.size("num_ln_in_parallel_attn", 1 + is_new) != 2 else 2
    heads = config.size("num_attention_heads")
    if is_new:
        kv_heads = config.size("num_kv_heads", heads)
    else:
        kv_heads = 1 if config.flag("multi_query", True) else heads
    family = replace(family, norms=norms, parallel=is_new or parallel, rotary=not config.flag("alibi"))
    return decoder(family, config.assuming(num_key_value_heads=kv_heads), task)


def _bigcode(family: Family, config: Config, task: Task) -> Shape:
    if config.flag("multi_query", True):
        config = config.assuming(num_key_value_heads=1)
    return _gpt2(family, config, task)


def _opt(family: Family, config: Config, task: Task) -> Shape:
    if not config.flag("layer_norm_elementwise_affine", True):
        raise UncountableError(f"{config.file} is of an OPT whose norms have no weights")
    shape = replace(family.trunk(config), has_head=task == "generate", generates=task == "generate")
    hidden, width = shape.hidden, config.size("word_embed_proj_dim", shape.hidden)
    has_last_norm = config.flag("do_layer_norm_before", True) and not config.flag("_remove_final_layer_norm")
    after = has_last_norm * 2 * hidden + decoder_head(config, task, width)
    shape = with_positions(with_ends(shape, after=after), config.size("max_position_embeddings", 2048), 2)
    if width == hidden:
        return shape
    return with_ends(replace(shape, embedding_width=width), width * hidden, width * hidden)


def _may_cross_attend(config: Config, layer: Layer, index: int) -> Layer:
    return with_cross_attention(layer) if config.flag("add_cross_attention") else layer


CLASSIC = Family(
    names=PLAIN_HEADS,
    qkv_bias=True,
    output_bias=True,
    mlp_bias=True,
    gated=False,
    rotary=False,
    norm="layer",
    norm_bias=True,
    adjust=_may_cross_attend,
)

_ROTARY = replace(CLASSIC, rotary=True, adjust=None)
_FOUR_TIMES = {"intermediate_size": None}
_GPT2_NAMES = {
    **PLAIN_HEADS,
    "hidden_size": "hidden_size n_embd",
    "num_hidden_layers": "num_hidden_layers n_layer",
    "num_attention_heads": "num_attention_heads n_head",
    "max_position_embeddings": "max_position_embeddings n_positions",
    "intermediate_size": "n_inner",
    "hidden_act": "activation_function",
    "attention_dropout": "attn_pdrop",
    "residual_dropout": "resid_pdrop",
}
_GPT2_DEFAULTS = {
    **TIED,
    **_FOUR_TIMES,
    "max_position_embeddings": 1024,
    "attention_dropout": 0.1,
    "residual_dropout": 0.1,
}
_GPT2 = replace(CLASSIC, defaults=_GPT2_DEFAULTS, names=_GPT2_NAMES, one_projection=True)
_BLOOM_NAMES = {
    **PLAIN_HEADS,
    "hidden_size": "n_embed hidden_size",
    "num_hidden_layers": "num_hidden_layers n_layer",
    "num_attention_heads": "num_attention_heads n_head",
    "residual_dropout": "hidden_dropout",
}

FAMILIES = {
    # Its GELU is spelled out, but within one autograd function that keeps only its input.
    "bloom": replace(
        CLASSIC,
        defaults={**TIED, **_FOUR_TIMES},
        names={**_BLOOM_NAMES, "intermediate_size": "", "hidden_act": ""},
        one_projection=True,
        adjust=None,
        build=_bloom,
    ),
    "falcon": replace(
        _ROTARY,
        defaults={**TIED, **_FOUR_TIMES},
        names={**_BLOOM_NAMES, "intermediate_size": "ffn_hidden_size", "hidden_act": "activation"},
        qkv_bias="bias",
        output_bias="bias",
        mlp_bias="bias",
        one_projection=True,
        build=_falcon,
    ),
    "gpt2": replace(_GPT2, defaults={**_GPT2_DEFAULTS, "hidden_act": "gelu_new"}, build=_gpt2),
    "gpt_bigcode": replace(_GPT2, build=_bigcode),
    "gpt_neox": replace(
        _ROTARY,
        defaults={"attention_bias": True, "use_parallel_residual": True},
        names={**PLAIN_HEADS, "residual_dropout": "hidden_dropout"},
        **BIASABLE,
        one_projection=True,
        parallel="use_parallel_residual",
    ),
    "gptj": replace(
        _ROTARY,
        defaults={**_FOUR_TIMES, "hidden_act": "gelu_new"},
        names=_GPT2_NAMES,
        qkv_bias=False,
        output_bias=False,
        norms=1,
        parallel=True,
        build=_with_head_bias,
    ),
    "mpt": Family(
        {**TIED, **_FOUR_TIMES},
        {
            **PLAIN_HEADS,
            "hidden_size": "hidden_size d_model",
            "num_hidden_layers": "num_hidden_layers n_layers",
            "num_attention_heads": "num_attention_heads n_heads",
            "intermediate_size": "",
        },
        gated=False,
        rotary=False,
        one_projection=True,
        norm="layer",
        build=_mpt,
    ),
    "opt": replace(
        CLASSIC,
        defaults={**TIED, "enable_bias": True, "hidden_act": "relu", "residual_dropout": 0.1},
        names={
            **PLAIN_HEADS,
            "intermediate_size": "ffn_dim",
            "hidden_act": "activation_function",
            "residual_dropout": "dropout",
        },
        qkv_bias="enable_bias",
        output_bias="enable_bias",
        mlp_bias="enable_bias",
        adjust=None,
        build=_opt,
    ),
    "phi": replace(
        _ROTARY,
        defaults={"hidden_act": "gelu_new"},
        names={"residual_dropout": "resid_pdrop"},
        qk_norm="qk_layernorm",
        norms=1,
        parallel=True,
        build=_with_head_bias,
    ),
    "starcoder2": replace(
        _ROTARY,
        defaults={**TIED, "use_bias": True, "num_key_value_heads": 2},
        names={},
        qkv_bias="use_bias",
        output_bias="use_bias",
        mlp_bias="use_bias",
        slides=windows.every_layer,
    ),
}
