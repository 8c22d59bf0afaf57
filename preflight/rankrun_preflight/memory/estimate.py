"""The arithmetic: the least that the fullest core can need, and what it is expected to need."""

from dataclasses import asdict, dataclass

from .device import Kind
from .shape import Shape, share
from .training import OPTIMIZER_COSTS, PRECISION_COSTS, Settings

FP32 = 4


@dataclass(frozen=True)
class Usage:
    """Bytes on one core. The terms do not all exist at once, so `peak` is less than their sum."""

    parameters: int  # a count, before ZeRO shards them
    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    buffers: int
    peak: int

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    def terms(self) -> dict[str, int]:
        return {term: size for term, size in asdict(self).items() if term != "parameters"}


def least(shape: Shape, settings: Settings, kind: Kind) -> Usage:
    """A bound that no implementation of these settings gets under. Refusals rest on this alone."""
    working, state = PRECISION_COSTS[settings.precision]
    # Most stacks copy KV heads when TP exceeds them, but only Neuron's has no other way.
    rank, ways = (shape.split(settings.tp), 1) if kind == "neuron" else (shape, settings.tp)
    # However the layers are dealt out, the fullest stage holds at least the average.
    parameters = rank.parameters // (ways * settings.pp)
    # No option states expert parallelism, so allow for the widest.
    experts = shape.layers * rank.expert_parameters // (ways * settings.pp)

    def held(sharded_from: int) -> int:
        sharded = parameters if settings.zero >= sharded_from else experts
        return parameters - sharded + sharded // settings.replicas

    weights, gradients = working * held(3), working * held(2)
    # Mixed precision can keep just the half of a master weight that the working copy lacks.
    optimizer = (state - working + _moment_bytes(settings)) * held(1)
    activations = working * _least_activations(shape, settings, kind)
    # Gradients appear as activations are freed, and a chunked loss keeps next to no logits.
    peak = weights + optimizer + max(gradients, activations)
    return Usage(parameters, weights, gradients, optimizer, activations, 0, 0, peak)


def expected(shape: Shape, settings: Settings) -> Usage:
    """What an ordinary PyTorch loop allocates on its fullest pipeline stage."""
    ends = {0, settings.pp - 1}
    return max((_expected_on(stage, shape, settings) for stage in ends), key=lambda usage: usage.peak)


def _moment_bytes(settings: Settings) -> int:
    moments, size = OPTIMIZER_COSTS[settings.optimizer]
    return moments * (size or PRECISION_COSTS[settings.precision].state_bytes)


def _attention_width(shape: Shape) -> int:
    """Queries, keys, values and the output. Fused kernels keep no matrix of scores."""
    return 2 * shape.query_width + 2 * shape.kv_width


def _mlp_width(shape: Shape) -> int:
    return shape.intermediate + shape.active_experts * shape.expert_intermediate


def _matmul_width(shape: Shape) -> int:
    """Values a token that a layer cannot get back without repeating a matrix product."""
    return shape.hidden + _attention_width(shape) + shape.mlp_inputs * _mlp_width(shape)


def _least_activations(shape: Shape, settings: Settings, kind: Kind) -> int:
    # XLA recomputes of its own accord when memory is short.
    if settings.activation_checkpointing == "none" and kind in ("cpu", "gpu"):
        width = shape.layers * _matmul_width(shape) // settings.pp
    elif settings.activation_checkpointing == "offload":
        width = shape.hidden + _attention_width(shape)
    else:
        width = shape.layers * shape.hidden // settings.pp + _attention_width(shape)
        width = min(width, shape.layers * _matmul_width(shape) // settings.pp)
    return width * settings.micro_batch * settings.seq_len // (settings.tp * settings.cp)


def _expected_on(stage: int, shape: Shape, settings: Settings) -> Usage:
    working, state = PRECISION_COSTS[settings.precision]
    rank = shape.split(settings.tp)
    first, last = stage == 0, stage == settings.pp - 1
    layers = share(shape.layers, settings.pp)
    own_head = last and not (first and shape.tied)
    ends = first * rank.embedding_parameters + own_head * rank.head_parameters + last * rank.norm_parameters
    parameters = layers * rank.layer_parameters + ends

    def held(sharded_from: int) -> int:
        return share(parameters, settings.replicas) if settings.zero >= sharded_from else parameters

    weights, gradients = working * held(3), state * held(2)
    master = state if state > working else 0
    optimizer = (master + _moment_bytes(settings)) * held(1)

    tokens = share(settings.micro_batch * settings.seq_len, settings.cp)
    in_flight = settings.pp - stage  # micro-batches, under the 1F1B schedule
    running, kept = (share(tokens * size, settings.tp) for size in _expected_token_bytes(shape, settings))
    stored = kept * layers * in_flight
    # The logits, then in fp32 their log-softmax and a gradient of each.
    logits = (last and shape.has_head) * tokens * rank.vocabulary * (working + 3 * FP32)

    buffers = 0
    if settings.zero >= 2 and settings.replicas > 1:
        # The current and the prefetched layer, the ends of the model, and a gradient on its way out.
        gathered = (settings.zero == 3) * working * (2 * rank.layer_parameters + ends)
        buffers = gathered + (working + state) * rank.layer_parameters
    # PyTorch's default Adam makes one more copy during its step, when the activations are gone.
    step = state * held(1) if settings.optimizer in ("adam", "adamw") else 0
    backward = stored + max(running, logits) + buffers
    peak = weights + gradients + optimizer + max(backward, step)
    buffers = step if step > backward else buffers
    return Usage(parameters, weights, gradients, optimizer, stored + running, logits, buffers, peak)


def _expected_token_bytes(shape: Shape, settings: Settings) -> tuple[int, int]:
    """What a layer needs for a token while it runs, and what it keeps for the backward pass."""
    working = PRECISION_COSTS[settings.precision].working_bytes
    # RMSNorm written in eager PyTorch keeps an fp32 input, the normalised value and its output.
    norms = shape.norms * shape.hidden * (FP32 + 2 * working)
    norms += shape.qk_norm * (shape.query_width + shape.kv_width) * (FP32 + working)
    whole = norms + working * (_attention_width(shape) + 2 * shape.mlp_inputs * _mlp_width(shape))
    kept = {
        "none": whole,
        "selective": working * _matmul_width(shape),
        "full": working * shape.hidden,
        "offload": 0,
    }
    return whole, kept[settings.activation_checkpointing]
