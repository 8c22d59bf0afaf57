"""From a name to a Model."""

from .errors import ModelError
from .model import Model
from .single_model import read_single_model
from .source import PIPELINE_INDEX, locate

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


def read_model(name: str, offline: bool = False) -> Model:
    """Read a config file, a folder or a hub name; offline, only local files and the hub's cache are used.

    A valid config that is not understood gives a lower bound, without a shape.
    """
    config, source = locate(name, offline)
    if config.is_pipeline or config.file.endswith(PIPELINE_INDEX):
        from .pipeline import read_pipeline

        return read_pipeline(config, source)
    if _TELLING_KEYS.isdisjoint(config.values):
        raise ModelError(f"{config.file} is not a Hugging Face model config: it has no model_type")
    return read_single_model(config, source.folder)
