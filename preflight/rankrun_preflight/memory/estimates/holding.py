"""Which parameters a rank holds, and what they cost at rest."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ..models.shape import Layer, Matrix, Run, Shape, share
from ..terms import Terms
from .setup import Setup

# 4-bit weights have a scale for each block of 64: a byte, once the scales are quantised too.
_BLOCK = 64


class Held(NamedTuple):
    """Counts of parameters on one rank, before ZeRO shards them."""

    matrices: int = 0  # what quantisation applies to
    experts: int = 0
    others: int = 0
    adapters: int = 0

    @property
    def own(self) -> int:
        """The model's own, without adapters."""
        return self.matrices + self.experts + self.others

    def plus(self, other: "Held", times: int = 1) -> "Held":
        return Held(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Stage:
    """One pipeline rank's part of the model, with its layers already split for TP."""

    index: int
    runs: tuple[Run, ...]
    first: bool
    last: bool
    vocabulary: int  # rows on this rank
    embedding: Held
    head: Held  # empty if it is the embedding
    held: Held

    @property
    def ends(self) -> Held:
        return self.embedding.plus(self.head)

    @property
    def larger_end(self) -> Held:
        return max(self.embedding, self.head, key=sum)


def fullest_stages(shape: Shape, setup: Setup) -> list[Stage]:
    """Those that could need the most. The second can, where a model begins with dense layers."""
    last = setup.settings.pp - 1
    indexes = {0, min(1, last), last} if len(shape.runs) > 1 else {0, last}
    return [stage(shape, setup, index) for index in sorted(indexes)]


def stage(shape: Shape, setup: Setup, index: int) -> Stage:
    settings = setup.settings
    first, last = index == 0, index == settings.pp - 1
    runs = tuple(
        Run(_split(layer, settings.tp), length) for layer, length in _dealt(shape, settings.pp, index)
    )
    vocabulary = share(shape.vocabulary, setup.vocabulary_ways)
    own_head = shape.has_head and not (first and shape.tied)
    embedding = Held(others=first * (vocabulary * shape.token_width + shape.input_parameters))
    head_rows = own_head * share(shape.vocabulary, settings.tp)
    head = Held(others=last * (head_rows * shape.token_width + shape.output_parameters))
    held = embedding.plus(head)
    for layer, length in runs:
        held = held.plus(held_in(layer, setup), length)
    return Stage(index, runs, first, last, vocabulary, embedding, head, held)


def held_in(layer: Layer, setup: Setup) -> Held:
    matrices = sum(matrix.parameters for matrix in layer.matrices)
    adapters = sum(adapter_parameters(matrix, setup) for matrix in layer.matrices)
    if layer.experts and setup.adapts:
        each = sum(adapter_parameters(matrix, setup) for matrix in layer.experts.each.matrices(layer.hidden))
        adapters += each * share(layer.experts.count, setup.settings.expert_ways)
    return Held(
        matrices, layer.expert_parameters // setup.settings.expert_ways, layer.vector_parameters, adapters
    )


def adapter_parameters(matrix: Matrix, setup: Setup) -> int:
    adapted = setup.adapts and matrix.role in setup.settings.lora_targets
    return setup.settings.lora_rank * (matrix.inputs + matrix.outputs) if adapted else 0


def trained(held: Held, setup: Setup, sharded_from: int | None = None) -> int:
    """Trained parameters: all, or those for which a rank keeps state that ZeRO shards from that stage on."""
    if sharded_from is None:
        return held.adapters if setup.adapts else held.own
    if setup.adapts:
        return share(held.adapters, setup.shards(sharded_from))
    experts = share(held.experts, setup.shards(sharded_from, experts=True))
    return share(held.matrices + held.others, setup.shards(sharded_from)) + experts


def gathered_bytes(held: Held, setup: Setup) -> int:
    """Whole, as a forward pass uses them."""
    frozen = setup.frozen_matrix_bytes if setup.adapts or not setup.trains else setup.compute_bytes
    return int(frozen * (held.matrices + held.experts)) + setup.compute_bytes * (held.others + held.adapters)


def weight_bytes(held: Held, setup: Setup) -> int:
    if setup.settings.offload == "weights":
        return 0
    trainable = setup.weight_bytes * trained(held, setup, 3) if setup.trains else 0
    if setup.trains and not setup.adapts:
        return trainable
    dense = setup.frozen_matrix_bytes * held.matrices + setup.compute_bytes * held.others
    experts = setup.frozen_matrix_bytes * held.experts
    frozen = dense / setup.shards(3) + experts / setup.shards(3, experts=True)
    return trainable + int(frozen) + _scale_bytes(held, setup)


def gradient_bytes(held: Held, setup: Setup) -> int:
    """Once the backward pass is over."""
    settings = setup.settings
    on_host = (
        settings.offload != "none"
        and settings.zero >= 2
        and (settings.offload == "weights" or not setup.fsdp)
    )
    if on_host or settings.optimizer_step == "in-backward":
        return 0
    return setup.gradient_bytes * trained(held, setup, 2)


def optimizer_bytes(held: Held, setup: Setup) -> int:
    if setup.settings.offload != "none":
        return 0
    return (setup.master_bytes + setup.moment_bytes) * trained(held, setup, 1)


def at_rest(held: Held, setup: Setup) -> Terms:
    """When a forward pass begins, in any step but the first."""
    gradients = gradient_bytes(held, setup) if setup.gradients_stay else 0
    return Terms(weight_bytes(held, setup), gradients, optimizer_bytes(held, setup))


def _scale_bytes(held: Held, setup: Setup) -> int:
    scaled = setup.settings.quantization == "int4" and not setup.packed_bytes
    blocks = (held.matrices + held.experts) // _BLOCK * scaled
    return blocks // (1 if setup.engine == "fsdp1" else setup.shards(3))  # they are no parameter of its


def _dealt(shape: Shape, stages: int, index: int) -> list[Run]:
    """Early stages take the layers that are left over."""
    each, extra = divmod(shape.layers, stages)
    start = index * each + min(index, extra)
    stop, runs = start + each + (index < extra), []
    for layer, length in shape.runs:
        if (taken := min(stop, length) - max(start, 0)) > 0:
            runs.append(Run(layer, taken))
        start, stop = start - length, stop - length
    return runs


@lru_cache(maxsize=256)
def _split(layer: Layer, tp: int) -> Layer:
    return layer.split(tp)
