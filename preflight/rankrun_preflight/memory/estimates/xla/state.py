"""What a JAX training step holds on one chip for its parameters, under XLA."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rankrun_preflight.memory.settings import Settings

from ...models.shape import Layer, Matrix, Run, Shape, share
from ..setup import FP32, HALF, MOMENTS, QUANTISED_BYTES


@dataclass(frozen=True)
class Chip:
    """One chip's part of the model. The layers are stacked and scanned; the tables lie outside the scan."""

    shape: Shape
    settings: Settings

    @cached_property
    def runs(self) -> list[Run]:
        """Split for TP, and of all pipeline stages."""
        tp = self.settings.tp
        return [Run(layer.split(tp) if tp > 1 else layer, length) for layer, length in self.shape.runs]

    @property
    def weight_size(self) -> int:
        return HALF if self.settings.precision in ("bf16", "fp16") else FP32

    @property
    def compute_size(self) -> int:
        return FP32 if self.settings.precision == "fp32" else HALF

    @property
    def head(self) -> int:
        """Parameters of the head, once gathered."""
        return self.shape.has_head * share(self.shape.embedding_parameters, self.settings.tp)

    def shards(self, from_stage: int) -> int:
        """Among how many chips a thing is split that ZeRO shards from that stage on."""
        return self.settings.shards if self.settings.zero >= from_stage else 1

    def stacked(self, from_stage: int) -> int:
        """Parameters of the layers."""
        shards = self.shards(from_stage)
        total = 0
        for layer, length in self.runs:
            experts = layer.expert_parameters
            total += length * (
                (layer.parameters - experts) // shards + experts // max(shards, self.settings.expert_ways)
            )
        return total // self.settings.pp

    def tables(self, from_stage: int) -> int:
        """Parameters outside the layers. Every pipeline stage has them."""
        outside = self.shape.parameters - self.shape.layer_parameters
        return outside // (self.settings.tp * self.shards(from_stage))

    def trained(self, from_stage: int) -> int:
        if self.settings.lora_rank:
            return self._adapters // self.shards(from_stage)
        return self.stacked(from_stage) + self.tables(from_stage)

    @cached_property
    def _adapters(self) -> int:
        settings = self.settings
        widths = sum(
            length * (matrix.inputs + matrix.outputs)
            for layer, length in self.runs
            for matrix in layer.matrices
            if matrix.role in settings.lora_targets
        )
        return settings.lora_rank * widths // settings.pp


def weights(chip: Chip) -> int:
    settings = chip.settings
    trained = chip.weight_size * chip.trained(3)
    if not settings.lora_rank:
        return trained
    frozen_size = QUANTISED_BYTES.get(settings.quantization, chip.weight_size)
    return trained + int(frozen_size * chip.stacked(3)) + chip.weight_size * chip.tables(3)


def moments(chip: Chip) -> int:
    optimizer = chip.settings.optimizer
    each = 1 if optimizer == "adam-8bit" else chip.weight_size
    return chip.trained(1) * MOMENTS[optimizer] * each


def gradient_size(chip: Chip) -> int:
    """Under ZeRO-1, the whole gradient stays as it was computed, and only a chip's slice is widened."""
    settings = chip.settings
    narrow = settings.gradient_precision == "16-bit" or (settings.zero == 1 and settings.shards > 1)
    return min(chip.weight_size, chip.compute_size) if narrow else chip.weight_size


def stacked_gradients(chip: Chip) -> int:
    """The backward scan writes into one array for all layers, which is whole from its first turn."""
    return gradient_size(chip) * (chip.trained(2) if chip.settings.lora_rank else chip.stacked(2))


def accumulator(chip: Chip) -> int:
    """The sum over micro-batches, beside each one's own gradients. A pipeline needs none."""
    accumulates = chip.settings.grad_accum > 1 and chip.settings.pp == 1
    return accumulates * gradient_size(chip) * chip.trained(2)


def casts(chip: Chip) -> int:
    """XLA lifts the cast to bf16 out of the scan, for all layers at once. A TPU multiplies fp32 so too."""
    settings = chip.settings
    quantized = settings.lora_rank and settings.quantization != "none"
    if chip.weight_size == HALF or quantized:
        return 0
    return HALF * chip.stacked(3)


def layer_weights(chip: Chip, layer: Layer) -> int:
    """The layer's gathered weights, and the gradient of its largest matrix before that is scattered."""
    ep = chip.settings.expert_ways
    whole = layer.parameters - layer.expert_parameters + layer.expert_parameters // ep
    largest = _largest(layer.matrices)
    if experts := layer.experts:
        largest = max(largest, _largest(experts.each.matrices(layer.hidden)) * share(experts.count, ep))
    return HALF * ((chip.shards(3) > 1) * whole + (not chip.settings.lora_rank) * largest)


def _largest(matrices: Sequence[Matrix]) -> int:
    return max(matrix.parameters for matrix in matrices)
