"""Reads the model that a name refers to, from its config and from any weights next to it."""

import re
from dataclasses import replace

from rankrun_preflight.memory.models.architectures import model_of, text_part
from rankrun_preflight.memory.models.checkpoint import (
    Checkpoint,
    is_diffusers,
    read_checkpoint,
    stored_dtype,
    stored_parameters,
)
from rankrun_preflight.memory.models.config import (
    MAX_LAYERS,
    MAX_SIZE,
    ModelConfig,
    ModelError,
    UnknownArchitectureError,
    quantization_of,
)
from rankrun_preflight.memory.models.shape import Component, Model
from rankrun_preflight.memory.models.source import CONFIG, PIPELINE_INDEX, Source, locate

# A lower bound on the parameters of an unknown architecture, from the sizes in its config.

_HIDDEN = ("hidden_size", "d_model", "n_embd", "dim", "emb_dim")
_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_EMBEDDING_WIDTH = re.compile(r"emb\w*_(?:size|dim)|d_emb|hidden_size|hidden_dim")
_MLP_WIDTH = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|^d_ff$|^n_inner$|^d_inner$")
# Keys which suggest that layers share weights, differ in kind or are factorised, so that the sizes say little
# about each layer.
_IRREGULAR = re.compile(
    r"hidden_groups|share\w*_(?:layer|weight|param|block)|(?:layer|weight|param)\w*_shar|recur|loop|cycles"
    r"|bottleneck|hybrid|block_(?:type|config|size)s|layers_block|per_layer_config|mem_blocks|latent|_groups$"
)
# Keys of an adaptive embedding, which is narrower for rare tokens, or of a speech encoder, which has none.
_NO_FULL_EMBEDDING = ("cutoffs", "div_val", "blank_token_id", "ctc_loss_reduction")


def implied_parameters(config: ModelConfig) -> int:
    """The parameters of one token embedding, and of two matrices of the narrowest MLP in each layer."""
    sizes = {
        key: value for key, value in config.values.items() if type(value) is int and 0 < value <= MAX_SIZE
    }
    hidden = min((sizes[key] for key in _HIDDEN if key in sizes), default=0)
    narrowest = min([hidden, *(size for key, size in sizes.items() if _EMBEDDING_WIDTH.search(key))])
    embedding = sizes.get("vocab_size", 0) * narrowest
    if any(key in config.values for key in _NO_FULL_EMBEDDING):
        embedding = 0
    if any(value and _IRREGULAR.search(key) for key, value in config.values.items()):
        return embedding
    layers = min((sizes[key] for key in _LAYERS if key in sizes), default=0)
    return embedding + min(layers, MAX_LAYERS) * 2 * hidden * _mlp_width(config, sizes)


def _mlp_width(config: ModelConfig, sizes: dict[str, int]) -> int:
    """The smaller of a dense layer's width and all experts' together, since a layer may be either."""
    widths = {key: size for key, size in sizes.items() if _MLP_WIDTH.search(key)}
    if any(isinstance(value, list) and _MLP_WIDTH.search(key) for key, value in config.values.items()):
        return 0
    experts = min(
        (sizes[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in sizes),
        default=1,
    )
    if "moe_intermediate_size" in widths:
        widths["moe_intermediate_size"] *= experts
        widths = {key: width for key, width in widths.items() if "shared" not in key}
    return min(widths.values(), default=0)


# A single model.

_T5 = ("t5", "mt5", "umt5")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def read_single_model(config: ModelConfig, directory: str) -> Model:
    """A model that is not a pipeline. `directory` has its weights, and may be "" for none."""
    text = text_part(config) or config
    checkpoint = read_checkpoint(directory) if directory else None
    try:
        if is_diffusers(config):
            model = _diffusers(config, checkpoint)
        else:
            model = _transformer(config, text, checkpoint)
    except UnknownArchitectureError as reason:
        model = _unknown_architecture(config, text, checkpoint, str(reason))
    quantization = quantization_of(config, text)
    return replace(
        model,
        dtype=_dtype(config) or _dtype(text) or (stored_dtype(checkpoint) if checkpoint else ""),
        quantization=quantization.kind,
        quantization_bits=quantization.bits,
        stored_bytes=checkpoint.stored_bytes if checkpoint else 0,
        context_length=model.context_length or _context_length(text),
    )


def _diffusers(config: ModelConfig, checkpoint: Checkpoint | None) -> Model:
    from rankrun_preflight.memory.models.diffusion import diffusion_parameters

    # Packed weights do not show how many they are, so the formula counts those.
    is_packed = quantization_of(config).bits > 0
    stored = stored_parameters(checkpoint, config, config) if checkpoint and not is_packed else 0
    return Model(config.file, stored or diffusion_parameters(config))


def _transformer(config: ModelConfig, text: ModelConfig, checkpoint: Checkpoint | None) -> Model:
    model = model_of(config)
    if model.exact and config.model_type in _T5 and config.get("tie_word_embeddings") is False:
        return _with_stored_head(model, checkpoint)
    if checkpoint and not model.exact:
        return _with_other_stored_weights(model, stored_parameters(checkpoint, config, text))
    return model


def _unknown_architecture(
    config: ModelConfig, text: ModelConfig, checkpoint: Checkpoint | None, reason: str
) -> Model:
    if checkpoint and (stored := stored_parameters(checkpoint, config, text)):
        return Model(config.file, stored, False, caveat=f"{reason}, so only its stored weights are counted")
    least = 0 if is_diffusers(config) else implied_parameters(text)
    caveat = f"{reason}, so only the weights that its sizes imply are counted" if least else reason
    return Model(config.file, least, False, caveat=caveat)


def _with_stored_head(model: Model, checkpoint: Checkpoint | None) -> Model:
    """Unties a T5's head if the checkpoint has one. transformers does so on loading, whatever the config."""
    if model.shape is None or not model.shape.has_head:
        return model
    if checkpoint is None:
        caveat = f"its checkpoint may add an output layer of {model.shape.embedding_parameters:,} parameters"
        return replace(model, exact=False, caveat=caveat)
    shape = replace(model.shape, tied=all(tensor.name != "lm_head.weight" for tensor in checkpoint.tensors()))
    return replace(model, parameters=shape.parameters, shape=shape)


def _with_other_stored_weights(model: Model, stored: int) -> Model:
    """Adds the parameters that only the checkpoint shows."""
    if model.shape is None or (rest := stored - model.parameters) <= 0:
        return model
    return replace(
        model,
        parameters=stored,
        shape=replace(model.shape, input_parameters=model.shape.input_parameters + rest),
        components=(*model.components, Component("other stored weights", rest)),
        caveat=f"{model.caveat}, except as stored weights",
    )


def _dtype(config: ModelConfig) -> str:
    named = config.get("dtype") or config.get("torch_dtype")
    return named.strip().lower().removeprefix("torch.") if isinstance(named, str) else ""


def _context_length(config: ModelConfig) -> int:
    lengths = (config.get(key) for key in _CONTEXT_KEYS)
    return next((length for length in lengths if type(length) is int and 0 < length <= MAX_SIZE), 0)


# A diffusers pipeline, as the sum of its components.

MAX_COMPONENTS = 32

_WEIGHTLESS = re.compile(r"Scheduler|Tokenizer|Processor|FeatureExtractor|Guidance")


def read_pipeline(index: ModelConfig, source: Source) -> Model:
    parts = {name: _component(name, kind, source) for name, kind in _classes(index).items()}
    found = {name: part for name, part in parts.items() if part}
    caveats = [part.caveat for part in found.values() if not part.exact]
    if missing := [name for name in parts if name not in found]:
        caveats.insert(0, f"no {CONFIG} was found for {', '.join(missing)}")
    models = list(found.values()) or [Model(index.file, 0)]
    # One quantisation stands for all components. The narrowest keeps the lower bound valid.
    narrowest = min(models, key=lambda model: model.quantization_bits or 16)
    all_stored = not missing and all(model.stored_bytes for model in models)
    return Model(
        index.file,
        sum(model.parameters for model in models),
        exact=not caveats,
        caveat="; ".join(caveats),
        dtype=max(models, key=lambda model: model.parameters).dtype,
        quantization=narrowest.quantization,
        quantization_bits=narrowest.quantization_bits,
        stored_bytes=sum(model.stored_bytes for model in models) if all_stored else 0,
        components=tuple(Component(name, part.parameters) for name, part in found.items()),
        is_pipeline=True,
    )


def _classes(index: ModelConfig) -> dict[str, str]:
    """The class of each component with weights.

    The index lists [library, class], or [null, null] if unused.
    """
    classes = {
        name: entry[1]
        for name, entry in index.values.items()
        if isinstance(entry, list) and len(entry) > 1 and isinstance(entry[1], str)
        if re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII) and not _WEIGHTLESS.search(entry[1])
    }
    if not classes:
        raise ModelError(f"{index.file} lists no component with weights")
    if len(classes) > MAX_COMPONENTS:
        raise ModelError(f"{index.file} lists more than the limit of {MAX_COMPONENTS} components")
    return classes


def _component(name: str, kind: str, source: Source) -> Model | None:
    config = source.config(f"{name}/{CONFIG}")
    if config is None:
        return None
    # The pipeline loads the class that it lists, such as the encoder alone of a whole T5.
    config = replace(config, values={**config.values, "architectures": [kind]})
    return read_single_model(config, source.path(name))


# A file with none of these is something else, such as a tokenizer's or DeepSpeed's config.
_MODEL_CONFIG_KEYS = {
    "model_type",
    "architectures",
    "architecture",
    "_class_name",
    "hidden_size",
    "d_model",
    "dim",
}


def read_model(name: str, offline: bool = False) -> Model:
    """Reads a model from a config file, a directory or a hub name.

    Offline, only local files and the hub's cache are used. A valid config of an unknown architecture gives a
    lower bound on the parameters, and no shape.
    """
    config, source = locate(name, offline)
    if config.is_pipeline or config.file.endswith(PIPELINE_INDEX):
        return read_pipeline(config, source)
    if _MODEL_CONFIG_KEYS.isdisjoint(config.values):
        raise ModelError(f"{config.file} is not a Hugging Face model config: it has no model_type")
    return read_single_model(config, source.directory)
