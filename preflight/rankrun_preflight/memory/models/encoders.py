"""The families of text encoders, image encoders and encoder-decoders."""

from dataclasses import replace

from rankrun_preflight.memory.models.config import ModelConfig, UnknownArchitectureError
from rankrun_preflight.memory.models.decoders import GPT2_STYLE
from rankrun_preflight.memory.models.family import (
    PLAIN_HEADS,
    TIED,
    Family,
    Task,
    class_name,
    labels,
    linear,
    with_cross_attention,
    with_outer_parameters,
    with_positions,
    with_vectors,
)
from rankrun_preflight.memory.models.shape import LayerGroup, Shape


def _text_encoder(
    family: Family, config: ModelConfig, task: Task, token_types: int, has_pooler: bool
) -> Shape:
    shape = with_positions(family.trunk(config), config.size("max_position_embeddings", 512), token_types)
    hidden, has_head = shape.hidden, task in ("masked", "generate")
    dense, classifier = linear(hidden, hidden), linear(hidden, labels(config))
    # BERT and RoBERTa store their head's bias twice when the head is untied.
    biases = shape.vocabulary * (2 if has_pooler and not shape.tied else 1)
    heads = {
        "base": dense if has_pooler else 0,
        "classify": dense + classifier,
        "tag": classifier,
        "answer": classifier,
    }
    after = dense + 2 * hidden + biases if has_head else heads.get(task, 0)
    return with_outer_parameters(
        replace(shape, has_head=has_head, generates=task == "generate"), 2 * hidden, after
    )


def _bert(family: Family, config: ModelConfig, task: Task) -> Shape:
    return _text_encoder(family, config, task, config.count("type_vocab_size", 2), has_pooler=True)


def _distilbert(family: Family, config: ModelConfig, task: Task) -> Shape:
    return _text_encoder(family, config, task, 0, has_pooler=False)


def _clip_text(family: Family, config: ModelConfig, task: Task) -> Shape:
    shape = with_positions(family.trunk(config), config.size("max_position_embeddings", 77))
    projection = config.size("projection_dim", 512) if task == "project" else 0
    return with_outer_parameters(shape, after=(2 + projection) * shape.hidden)


def _sides(config: ModelConfig, name: str) -> tuple[int, int]:
    """A height and a width, given as a pair or as one size."""
    value = config.get(name)
    sides = config.sizes(name) if value and isinstance(value, list) else [config.size(name)]
    return sides[0], sides[-1]


def _patched(family: Family, config: ModelConfig, class_tokens: int, patch_bias: bool) -> Shape:
    """An image encoder: patch and position embeddings, the layers, and a final norm."""
    shape = family.trunk(config)
    patch, image = _sides(config, "patch_size"), _sides(config, "image_size")
    rows, columns = image[0] // patch[0], image[1] // patch[1]
    pixels = config.size("num_channels", 3) * patch[0] * patch[1]
    shape = with_positions(shape, rows * columns + class_tokens)
    patches = linear(pixels, shape.hidden) if patch_bias else pixels * shape.hidden
    return with_outer_parameters(shape, patches + class_tokens * shape.hidden, 2 * shape.hidden)


def _vit(family: Family, config: ModelConfig, task: Task) -> Shape:
    shape = _patched(family, config, class_tokens=1, patch_bias=True)
    outputs = {"base": config.size("pooler_output_size", shape.hidden), "classify": labels(config)}
    return with_outer_parameters(shape, after=linear(shape.hidden, outputs.get(task, 0)))


def _clip_vision(family: Family, config: ModelConfig, task: Task) -> Shape:
    shape = _patched(family, config, class_tokens=1, patch_bias=False)
    projection = config.size("projection_dim", 512) if task == "project" else 0
    return with_outer_parameters(shape, 2 * shape.hidden, projection * shape.hidden)


def _siglip_vision(family: Family, config: ModelConfig, task: Task) -> Shape:
    shape = _patched(family, config, class_tokens=0, patch_bias=True)
    pooler = (
        shape.layer_groups[0].layer.parameters - shape.hidden
    )  # a layer with a learned query and only one norm
    return with_outer_parameters(shape, after=pooler if config.flag("vision_use_head", True) else 0)


def _pixtral(family: Family, config: ModelConfig, task: Task) -> Shape:
    shape = family.trunk(config)
    return with_outer_parameters(
        shape, (config.size("num_channels", 3) * config.size("patch_size") ** 2 + 1) * shape.hidden
    )


_BERT_NAMES = {
    **PLAIN_HEADS,
    "attention_dropout": "attention_probs_dropout_prob",
    "residual_dropout": "hidden_dropout_prob",
}
_BERT = replace(
    GPT2_STYLE,
    defaults={**TIED, "attention_dropout": 0.1, "residual_dropout": 0.1},
    names=_BERT_NAMES,
    build=_bert,
    tasks=("base", "masked", "generate", "classify", "tag", "answer"),
)
_NO_TOKENS = {**PLAIN_HEADS, "vocab_size": ""}
_IMAGES = {"vocab_size": 0, "image_size": 224, "patch_size": 16}
_CLIP = replace(GPT2_STYLE, defaults={"hidden_act": "quick_gelu"}, adjust=None, tasks=("base", "project"))

ENCODER_FAMILIES = {
    "bert": _BERT,
    "camembert": _BERT,
    "clip_text_model": replace(_CLIP, build=_clip_text),
    "clip_vision_model": replace(
        _CLIP, defaults={**_CLIP.defaults, **_IMAGES, "patch_size": 32}, names=_NO_TOKENS, build=_clip_vision
    ),
    "distilbert": replace(
        _BERT,
        names={
            **PLAIN_HEADS,
            "hidden_size": "hidden_size dim",
            "num_hidden_layers": "num_hidden_layers n_layers",
            "num_attention_heads": "num_attention_heads n_heads",
            "intermediate_size": "hidden_dim",
            "hidden_act": "activation",
            "residual_dropout": "dropout",
        },
        adjust=None,
        build=_distilbert,
    ),
    "pixtral": Family(_IMAGES, _NO_TOKENS, build=_pixtral, tasks=("base",)),
    "roberta": _BERT,
    "siglip_vision_model": replace(
        _CLIP, defaults=_IMAGES, names=_NO_TOKENS, build=_siglip_vision, tasks=("base",)
    ),
    "vit": replace(
        GPT2_STYLE,
        defaults={**_IMAGES, "qkv_bias": True},
        names={**_BERT_NAMES, "vocab_size": "", "head_dim": "head_dim"},
        qkv_bias="qkv_bias",
        adjust=None,
        build=_vit,
        tasks=("base", "classify"),
    ),
    "xlm-roberta": _BERT,
}


# Encoder-decoders.

_ENCODER = {
    "num_hidden_layers": "num_hidden_layers encoder_layers",
    "num_attention_heads": "num_attention_heads encoder_attention_heads",
    "intermediate_size": "encoder_ffn_dim",
}
_DECODER = {
    "num_hidden_layers": "decoder_layers",
    "num_attention_heads": "decoder_attention_heads",
    "intermediate_size": "decoder_ffn_dim",
}


def _with_decoder(encoder: Shape, layer_groups: tuple[LayerGroup, ...], task: Task) -> Shape:
    crossing = (LayerGroup(with_cross_attention(group.layer), group.length) for group in layer_groups)
    generates = task == "generate"
    return replace(
        encoder, layer_groups=(*encoder.layer_groups, *crossing), has_head=generates, generates=generates
    )


def _head(config: ModelConfig, task: Task, hidden: int) -> int:
    classifier = linear(hidden, labels(config))
    heads = {"classify": linear(hidden, hidden) + classifier, "tag": classifier, "answer": classifier}
    return heads.get(task, 0)


def _t5(family: Family, config: ModelConfig, task: Task) -> Shape:
    kind = config.text("feed_forward_proj").lower()
    config = config.assuming(hidden_act="gelu_new" if kind == "gated-gelu" else kind.rpartition("-")[2])
    family = replace(family, gated=kind.startswith("gated"))
    shape = replace(family.trunk(config), tied=True)  # transformers unties it only for a stored head
    stacks = 1
    if task not in ("encoder", "tag", "bare"):
        depth = config.depth("num_decoder_layers", shape.layers)
        shape, stacks = _with_decoder(shape, (LayerGroup(shape.layer_groups[0].layer, depth),), task), 2
    buckets = config.size("relative_attention_num_buckets", 32) * shape.attention.heads
    if config.model_type == "umt5":  # every layer has position biases of its own
        layer_groups = tuple(
            LayerGroup(with_vectors(layer, buckets), length) for layer, length in shape.layer_groups
        )
        shape, buckets = replace(shape, layer_groups=layer_groups), 0
    return with_outer_parameters(
        shape, stacks * buckets, stacks * shape.hidden + _head(config, task, shape.hidden)
    )


def _two_stacks(family: Family, config: ModelConfig, task: Task) -> Shape:
    if task == "bare" or class_name(config).endswith("ForCausalLM"):
        raise UnknownArchitectureError(
            f"{class_name(config)} in {config.file} may use only a part of the model"
        )

    encoder, decoder = (replace(config, names={**config.names, **names}) for names in (_ENCODER, _DECODER))
    return _with_decoder(family.trunk(encoder), family.layer_groups(decoder), task)


def _bart(family: Family, config: ModelConfig, task: Task) -> Shape:
    shape = _two_stacks(family, config, task)
    positions = config.size("max_position_embeddings", 1024)
    # Each stack has positions with two spare rows and a norm; untied, it has a token embedding too.
    each = (positions + 2 + 2) * shape.hidden + (0 if shape.tied else shape.embedding_parameters)
    return with_outer_parameters(
        replace(shape, learned_positions=positions), 2 * each, _head(config, task, shape.hidden)
    )


def _whisper(family: Family, config: ModelConfig, task: Task) -> Shape:
    shape = with_positions(_two_stacks(family, config, task), config.size("max_target_positions", 448))
    hidden = shape.hidden
    # Keys have no bias. Attention has no field for that, so it is subtracted from the layer's vectors.
    layer_groups = tuple(
        LayerGroup(with_vectors(layer, -hidden * (layer.norms - 1)), length)
        for layer, length in shape.layer_groups
    )
    convolutions = linear(3 * config.size("num_mel_bins", 80), hidden) + linear(3 * hidden, hidden)
    frames = config.size("max_source_positions", 1500)
    return with_outer_parameters(
        replace(shape, layer_groups=layer_groups), convolutions + frames * hidden, 2 * 2 * hidden
    )


_T5 = Family(
    {"head_dim": 64, "feed_forward_proj": "relu", "attention_dropout": 0.1, "residual_dropout": 0.1},
    {
        "hidden_size": "hidden_size d_model",
        "num_hidden_layers": "num_hidden_layers num_layers",
        "num_attention_heads": "num_attention_heads num_heads",
        "num_key_value_heads": "",
        "head_dim": "head_dim d_kv",
        "intermediate_size": "d_ff",
        "hidden_act": "dense_act_fn",
        "attention_dropout": "dropout_rate",
        "residual_dropout": "dropout_rate",
    },
    rotary=False,
    build=_t5,
    tasks=("generate", "base", "encoder", "classify", "tag", "answer"),
)
_MT5 = replace(_T5, defaults={**_T5.defaults, "feed_forward_proj": "gated-gelu"})
_BART = replace(
    GPT2_STYLE,
    defaults={**TIED, "residual_dropout": 0.1, "num_labels": 3},
    names={
        **PLAIN_HEADS,
        "hidden_size": "hidden_size d_model",
        "hidden_act": "activation_function",
        "residual_dropout": "dropout",
    },
    adjust=None,
    build=_bart,
    tasks=("generate", "base", "classify"),
)

ENCODER_DECODER_FAMILIES = {
    "bart": _BART,
    "mt5": _MT5,
    "t5": _T5,
    "umt5": _MT5,
    "whisper": replace(_BART, defaults=TIED, build=_whisper, tasks=("generate", "base")),
}
