"""One way of training a model on a device, and whether it fits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from . import estimate
from .device import Device
from .shape import Shape
from .training import Settings, Training

# The rest is for the allocator's slack, the runtime and the collectives' buffers.
COMFORTABLE_PERCENT = 90


@dataclass(frozen=True)
class Fit:
    shape: Shape
    training: Training
    device: Device
    checkpoint_dtype: str = ""

    @cached_property
    def favourable(self) -> Settings:
        return Settings.of(self.training, seq_len=1, precision="bf16", activation_checkpointing="offload")

    @cached_property
    def usual(self) -> Settings:
        fp32 = self.device.kind == "cpu" or self.checkpoint_dtype == "float32"
        seq_len = min(Settings.seq_len, self.shape.learned_positions or Settings.seq_len)
        return Settings.of(self.training, seq_len=seq_len, precision="fp32" if fp32 else Settings.precision)

    @cached_property
    def least(self) -> estimate.Usage:
        return estimate.least(self.shape, self.favourable, self.device.kind)

    @cached_property
    def expected(self) -> estimate.Usage:
        return estimate.expected(self.shape, self.usual)

    @property
    def impossible(self) -> bool:
        return self.least.peak > self.device.most_bytes

    @property
    def comfortable(self) -> bool:
        return (
            not self.impossible and 100 * self.expected.peak <= COMFORTABLE_PERCENT * self.device.usable_bytes
        )

    def changed(self, **options: Any) -> "Fit":
        return replace(self, training=replace(self.training, **options))
