"""Reads a model's dimensions from a config file, a directory or a name on the Hugging Face hub.

To add an architecture, add a `Family` for its model_type to a table in `decoders` or `encoders`.
"""

from rankrun_preflight.memory.models.config import HubUnavailableError, ModelError
from rankrun_preflight.memory.models.loader import read_model
from rankrun_preflight.memory.models.shape import Model

__all__ = ["HubUnavailableError", "Model", "ModelError", "read_model"]
