"""The memory check: what training a model needs on each core, against what the core has."""

from .budget import Budget, assess
from .config import ModelError
from .device import Device, UnknownDeviceError, device_found, device_named
from .model import Model, read_model
from .training import ACTIVATION_CHECKPOINTING, OPTIMIZERS, PRECISIONS, LayoutError, Training

__all__ = [
    "ACTIVATION_CHECKPOINTING",
    "OPTIMIZERS",
    "PRECISIONS",
    "Budget",
    "Device",
    "LayoutError",
    "Model",
    "ModelError",
    "Training",
    "UnknownDeviceError",
    "assess",
    "device_found",
    "device_named",
    "read_model",
]
