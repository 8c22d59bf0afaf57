"""Encoders of text and of images."""

from dataclasses import replace

from ..config import Config
from ..shape import Shape
from .classic import CLASSIC
from .family import PLAIN_HEADS, TIED, Family, linear, with_ends, with_positions
from .tasks import Task, labels


def _text_encoder(family: Family, config: Config, task: Task, token_types: int, has_pooler: bool) -> Shape:
    shape = with_positions(family.trunk(config), config.size("max_position_embeddings", 512), token_types)
    hidden, has_head = shape.hidden, task in ("masked", "generate")
    dense, classifier = linear(hidden, hidden), linear(hidden, labels(config))
    # BERT and RoBERTa hold their head's bias twice when nothing ties the two.
    biases = shape.vocabulary * (2 if has_pooler and not shape.tied else 1)
    heads = {
        "base": has_pooler * dense,
        "classify": dense + classifier,
        "tag": classifier,
        "answer": classifier,
    }
    after = dense + 2 * hidden + biases if has_head else heads.get(task, 0)
    return with_ends(replace(shape, has_head=has_head, generates=task == "generate"), 2 * hidden, after)


def _bert(family: Family, config: Config, task: Task) -> Shape:
    return _text_encoder(family, config, task, config.count("type_vocab_size", 2), has_pooler=True)


def _distilbert(family: Family, config: Config, task: Task) -> Shape:
    return _text_encoder(family, config, task, 0, has_pooler=False)


def _clip_text(family: Family, config: Config, task: Task) -> Shape:
    shape = with_positions(family.trunk(config), config.size("max_position_embeddings", 77))
    projection = config.size("projection_dim", 512) if task == "project" else 0
    return with_ends(shape, after=(2 + projection) * shape.hidden)


def _sides(config: Config, name: str) -> tuple[int, int]:
    """A height and a width, given as a pair or as one size."""
    value = config.get(name)
    sides = config.sizes(name) if value and isinstance(value, list) else [config.size(name)]
    return sides[0], sides[-1]


def _patched(family: Family, config: Config, class_tokens: int, patch_bias: bool) -> Shape:
    """The layers, with patches and their positions ahead and a norm after."""
    shape = family.trunk(config)
    patch, image = _sides(config, "patch_size"), _sides(config, "image_size")
    rows, columns = image[0] // patch[0], image[1] // patch[1]
    pixels = config.size("num_channels", 3) * patch[0] * patch[1]
    shape = with_positions(shape, rows * columns + class_tokens)
    return with_ends(shape, (pixels + patch_bias + class_tokens) * shape.hidden, 2 * shape.hidden)


def _vit(family: Family, config: Config, task: Task) -> Shape:
    shape = _patched(family, config, class_tokens=1, patch_bias=True)
    outputs = {"base": config.size("pooler_output_size", shape.hidden), "classify": labels(config)}
    return with_ends(shape, after=linear(shape.hidden, outputs.get(task, 0)))


def _clip_vision(family: Family, config: Config, task: Task) -> Shape:
    shape = _patched(family, config, class_tokens=1, patch_bias=False)
    projection = config.size("projection_dim", 512) if task == "project" else 0
    return with_ends(shape, 2 * shape.hidden, projection * shape.hidden)


def _siglip_vision(family: Family, config: Config, task: Task) -> Shape:
    shape = _patched(family, config, class_tokens=0, patch_bias=True)
    pooler = shape.runs[0].layer.parameters - shape.hidden  # a layer with a learned query and only one norm
    return with_ends(shape, after=pooler * config.flag("vision_use_head", True))


def _pixtral(family: Family, config: Config, task: Task) -> Shape:
    shape = family.trunk(config)
    return with_ends(
        shape, (config.size("num_channels", 3) * config.size("patch_size") ** 2 + 1) * shape.hidden
    )


_BERT_NAMES = {
    **PLAIN_HEADS,
    "attention_dropout": "attention_probs_dropout_prob",
    "residual_dropout": "hidden_dropout_prob",
}
_BERT = replace(
    CLASSIC,
    defaults={**TIED, "attention_dropout": 0.1, "residual_dropout": 0.1},
    names=_BERT_NAMES,
    build=_bert,
    tasks=("base", "masked", "generate", "classify", "tag", "answer"),
)
_NO_TOKENS = {**PLAIN_HEADS, "vocab_size": ""}
_IMAGES = {"vocab_size": 0, "image_size": 224, "patch_size": 16}
_CLIP = replace(CLASSIC, defaults={"hidden_act": "quick_gelu"}, adjust=None, tasks=("base", "project"))

FAMILIES = {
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
        CLASSIC,
        defaults={**_IMAGES, "qkv_bias": True},
        names={**_BERT_NAMES, "vocab_size": "", "head_dim": "head_dim"},
        qkv_bias="qkv_bias",
        adjust=None,
        build=_vit,
        tasks=("base", "classify"),
    ),
    "xlm-roberta": _BERT,
}
