"""One model, from its config and from the weights beside it."""

from dataclasses import replace

from .checkpoint import Checkpoint, read_checkpoint
from .config import MAX_SIZE, Config
from .errors import UncountableError
from .families import model_of, text_part
from .lower_bound import least_parameters
from .model import Component, Model
from .quantization import quantization_of
from .stored_count import is_diffusers, stored_dtype, stored_parameters

_T5 = ("t5", "mt5", "umt5")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def read_single_model(config: Config, folder: str) -> Model:
    text = text_part(config) or config
    checkpoint = read_checkpoint(folder) if folder else None
    try:
        if is_diffusers(config):
            model = _diffusers(config, checkpoint)
        else:
            model = _transformer(config, text, checkpoint)
    except UncountableError as reason:
        model = _bounded(config, text, checkpoint, str(reason))
    quantization = quantization_of(config, text)
    return replace(
        model,
        dtype=_dtype(config) or _dtype(text) or (stored_dtype(checkpoint) if checkpoint else ""),
        quantization=quantization.kind,
        quantization_bits=quantization.bits,
        stored_bytes=checkpoint.stored_bytes if checkpoint else 0,
        context_length=model.context_length or _context_length(text),
    )


def _diffusers(config: Config, checkpoint: Checkpoint | None) -> Model:
    from .families.diffusion import diffusion_parameters

    # Packed weights hide their number, so the formula goes first for those.
    is_packed = quantization_of(config).bits > 0
    stored = stored_parameters(checkpoint, config, config) if checkpoint and not is_packed else 0
    return Model(config.file, stored or diffusion_parameters(config))


def _transformer(config: Config, text: Config, checkpoint: Checkpoint | None) -> Model:
    model = model_of(config)
    if model.exact and config.model_type in _T5 and config.get("tie_word_embeddings") is False:
        return _with_stored_head(model, checkpoint)
    if checkpoint and not model.exact:
        return _completed(model, stored_parameters(checkpoint, config, text))
    return model


def _bounded(config: Config, text: Config, checkpoint: Checkpoint | None, reason: str) -> Model:
    if checkpoint and (stored := stored_parameters(checkpoint, config, text)):
        return Model(config.file, stored, False, caveat=f"{reason}, so only its stored weights are counted")
    least = 0 if is_diffusers(config) else least_parameters(text)
    caveat = f"{reason}, so only the weights that its sizes imply are counted" if least else reason
    return Model(config.file, least, False, caveat=caveat)


def _with_stored_head(model: Model, checkpoint: Checkpoint | None) -> Model:
    """transformers builds every T5 tied, whatever its config says, and unties it on loading a head."""
    if model.shape is None or not model.shape.has_head:
        return model
    if checkpoint is None:
        caveat = f"its checkpoint may add an output layer of {model.shape.embedding_parameters:,} parameters"
        return replace(model, exact=False, caveat=caveat)
    shape = replace(model.shape, tied=all(tensor.name != "lm_head.weight" for tensor in checkpoint.tensors()))
    return replace(model, parameters=shape.parameters, shape=shape)


def _completed(model: Model, stored: int) -> Model:
    """With the parts that only the checkpoint tells of."""
    if model.shape is None or (rest := stored - model.parameters) <= 0:
        return model
    return replace(
        model,
        parameters=stored,
        shape=replace(model.shape, input_parameters=model.shape.input_parameters + rest),
        components=(*model.components, Component("other stored weights", rest)),
        caveat=f"{model.caveat}, except as stored weights",
    )


def _dtype(config: Config) -> str:
    named = config.get("dtype") or config.get("torch_dtype")
    return named.strip().lower().removeprefix("torch.") if isinstance(named, str) else ""


def _context_length(config: Config) -> int:
    lengths = (config.get(key) for key in _CONTEXT_KEYS)
    return next((length for length in lengths if type(length) is int and 0 < length <= MAX_SIZE), 0)
