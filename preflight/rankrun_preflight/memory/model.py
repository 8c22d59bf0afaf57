"""The model that --model names."""

from dataclasses import dataclass, replace

from .config import Config, ModelError, UncountableError, read_config
from .families import shape_of
from .shape import Shape

# A file with none of these is something else, such as a tokenizer's or DeepSpeed's config.
_TELLING_KEYS = {
    "model_type",
    "architectures",
    "architecture",
    "_class_name",
    "hidden_size",
    "d_model",
    "dim",
}
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Model:
    file: str
    shape: Shape | None  # None if it cannot be counted
    why_uncounted: str = ""
    dtype: str = ""  # of the checkpoint
    text_part_only: bool = False


def read_model(path: str) -> Model:
    """Read a config.json or its folder. A valid one that we cannot count gives a Model without a shape."""
    config = read_config(path)
    if _TELLING_KEYS.isdisjoint(config.values):
        raise ModelError(f"{config.file} is not a Hugging Face model config: it has no model_type")
    text = config.section("text_config")
    try:
        shape = _counted(config, text or config)
    except UncountableError as reason:
        return Model(config.file, None, str(reason))
    dtype = _dtype(config) or _dtype(text or config)
    return Model(config.file, shape, dtype=dtype, text_part_only=text is not None)


def _counted(config: Config, text: Config) -> Shape:
    shape = shape_of(text)
    if config.section("quantization_config") or text.section("quantization_config"):
        raise UncountableError(f"{config.file} is of a quantised model, and only full training is estimated")
    classes = config.values.get("architectures")
    generates = not classes or any(ending in str(classes) for ending in _GENERATING_CLASSES)
    tied = shape.tied or config.flag("tie_word_embeddings")
    return replace(shape, has_head=shape.has_head and generates, tied=tied)


def _dtype(config: Config) -> str:
    return (config.text("dtype") or config.text("torch_dtype")).removeprefix("torch.")
