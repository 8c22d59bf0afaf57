"""Models with an encoder and a decoder that attends to it."""

from dataclasses import replace

from ..config import Config
from ..errors import UncountableError
from ..shape import Run, Shape
from .classic import CLASSIC
from .family import (
    PLAIN_HEADS,
    TIED,
    Family,
    linear,
    with_cross_attention,
    with_ends,
    with_positions,
    with_vectors,
)
from .tasks import Task, class_name, labels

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


def _with_decoder(encoder: Shape, runs: tuple[Run, ...], task: Task) -> Shape:
    crossing = (Run(with_cross_attention(run.layer), run.length) for run in runs)
    generates = task == "generate"
    return replace(encoder, runs=(*encoder.runs, *crossing), has_head=generates, generates=generates)


def _head(config: Config, task: Task, hidden: int) -> int:
    classifier = linear(hidden, labels(config))
    heads = {"classify": linear(hidden, hidden) + classifier, "tag": classifier, "answer": classifier}
    return heads.get(task, 0)


def _t5(family: Family, config: Config, task: Task) -> Shape:
    kind = config.text("feed_forward_proj").lower()
    config = config.assuming(hidden_act="gelu_new" if kind == "gated-gelu" else kind.rpartition("-")[2])
    family = replace(family, gated=kind.startswith("gated"))
    shape = replace(family.trunk(config), tied=True)  # transformers unties it only on finding a stored head
    stacks = 1
    if task not in ("encoder", "tag", "bare"):
        depth = config.depth("num_decoder_layers", shape.layers)
        shape, stacks = _with_decoder(shape, (Run(shape.runs[0].layer, depth),), task), 2
    buckets = config.size("relative_attention_num_buckets", 32) * shape.attention.heads
    if config.model_type == "umt5":  # every layer has position biases of its own
        runs = tuple(Run(with_vectors(layer, buckets), length) for layer, length in shape.runs)
        shape, buckets = replace(shape, runs=runs), 0
    return with_ends(shape, stacks * buckets, stacks * shape.hidden + _head(config, task, shape.hidden))


def _two_stacks(family: Family, config: Config, task: Task) -> Shape:
    if task == "bare" or class_name(config).endswith("ForCausalLM"):
        raise UncountableError(f"{class_name(config)} in {config.file} may use only a part of the model")

    encoder, decoder = (replace(config, names={**config.names, **names}) for names in (_ENCODER, _DECODER))
    return _with_decoder(family.trunk(encoder), family.runs(decoder), task)


def _bart(family: Family, config: Config, task: Task) -> Shape:
    shape = _two_stacks(family, config, task)
    positions = config.size("max_position_embeddings", 1024)
    # Each stack has positions with two spare rows and a norm; untied, it has a token embedding too.
    each = (positions + 2 + 2) * shape.hidden + (not shape.tied) * shape.embedding_parameters
    return with_ends(replace(shape, learned_positions=positions), 2 * each, _head(config, task, shape.hidden))


def _whisper(family: Family, config: Config, task: Task) -> Shape:
    shape = with_positions(_two_stacks(family, config, task), config.size("max_target_positions", 448))
    hidden = shape.hidden
    # Keys have no bias, which Attention cannot say, so theirs is taken off the layer's vectors.
    runs = tuple(
        Run(with_vectors(layer, -hidden * (layer.norms - 1)), length) for layer, length in shape.runs
    )
    convolutions = linear(3 * config.size("num_mel_bins", 80), hidden) + linear(3 * hidden, hidden)
    frames = config.size("max_source_positions", 1500)
    return with_ends(replace(shape, runs=runs), convolutions + frames * hidden, 2 * 2 * hidden)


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
    CLASSIC,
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

FAMILIES = {
    "bart": _BART,
    "mt5": _MT5,
    "t5": _T5,
    "umt5": _MT5,
    "whisper": replace(_BART, defaults=TIED, build=_whisper, tasks=("generate", "base")),
}
