"""What no implementation of a job's settings gets under, whatever its kernels and its framework."""

from ..models.model import Model
from ..models.shape import Layer, Shape
from ..terms import Terms, fullest
from .serving import kv_cache_bytes
from .setup import FP32, Setup


def least_peaks(model: Model, setup: Setup) -> dict[str, Terms]:
    settings, shape = setup.settings, model.shape
    state = _least_state(model, setup)
    one_sequence = shape if shape and not shape.has_two_sequences else None
    loaded = Terms(weights=state.weights)
    if not setup.trains:
        cached = loaded._replace(kv_cache=_least_cache(one_sequence, setup) if one_sequence else 0)
        names = ("prefill", "decode") if shape and shape.generates and shape.has_head else ("forward",)
        return {"load": loaded, **dict.fromkeys(names, cached)}
    forward = state._replace(gradients=state.gradients * (settings.grad_accum > 1))
    if one_sequence:
        forward = forward._replace(
            activations=setup.compute_bytes * _least_activations(one_sequence, setup),
            logits=setup.compute_bytes * _least_logits(one_sequence, setup),
        )
    # Gradients appear as activations are freed.
    return {
        "load": loaded,
        "forward": forward,
        "backward": fullest(forward, state),
        "optimizer step": state,
    }


def least_parameters(model: Model, setup: Setup) -> tuple[int, int]:
    """On the fullest core before ZeRO, and those of them that are experts'.

    However the layers are dealt out, the fullest stage holds at least the average.
    """
    settings, shape = setup.settings, model.shape
    ways = settings.tp * settings.pp
    if shape is None:
        # A pipeline's parts may take turns on the device. Any part of an unknown model may be experts.
        count = model.parameters
        if model.is_pipeline and (setup.trains or settings.offload == "components"):
            count = max((part.parameters for part in model.components), default=0)
        return count // ways, 0 if model.is_pipeline else count // ways
    experts = sum(layer.expert_parameters * length for layer, length in shape.runs) // ways
    # Towers may be frozen or left out.
    parameters = shape.parameters - sum(part.parameters for part in model.components)
    if setup.kind != "neuron":
        return parameters // ways, experts
    # Most stacks copy KV heads when TP exceeds them, but only Neuron's has no other way.
    split = sum(layer.split(settings.tp).parameters * length for layer, length in shape.runs)
    whole = shape.output_parameters
    tables = parameters - shape.layer_parameters - whole
    return (split + whole + tables // settings.tp) // settings.pp, experts


def _least_state(model: Model, setup: Setup) -> Terms:
    settings, size = setup.settings, setup.compute_bytes
    parameters, experts = least_parameters(model, setup)

    def held(sharded_from: int) -> int:
        dense = (parameters - experts) // setup.shards(sharded_from)
        return dense + experts // (settings.expert_ways * setup.shards(sharded_from, experts=True))

    if settings.offload == "weights":
        return Terms()
    if setup.adapts or not setup.trains:
        return Terms(weights=int(min(size, setup.frozen_matrix_bytes) * held(3)))
    if settings.offload == "optimizer":  # gradients can follow the state to the host
        return Terms(weights=size * held(3))
    # Mixed precision can keep just the half of a master weight that the working copy lacks.
    optimizer = (FP32 - size) * setup.mixed + setup.moment_bytes
    gradients = size * held(2) * (settings.optimizer_step != "in-backward")
    return Terms(size * held(3), gradients, optimizer * held(1))


def _least_cache(shape: Shape, setup: Setup) -> int:
    whole = sum(length * kv_cache_bytes(layer, setup) for layer, length in shape.runs)
    return whole * shape.generates // (setup.settings.tp * setup.settings.pp)


def _least_logits(shape: Shape, setup: Setup) -> int:
    """One copy, unless the loss or a compiler takes them a chunk at a time."""
    whole = shape.has_head and setup.settings.loss in ("full", "kernel") and setup.settings.pp == 1
    return setup.tokens * shape.vocabulary // setup.settings.tp * (whole and not setup.framework.compiler)


def _attention_width(layer: Layer) -> int:
    """Queries, keys, values and the output. Fused kernels keep no matrix of scores."""
    return layer.attention.query_width + layer.attention.cached_width + layer.attention.output_width


def _product_width(layer: Layer) -> int:
    """Values a token that a layer cannot get back without repeating a matrix product."""
    mlps = [(layer.mlp, 1)] if layer.mlp else []
    mlps += [(layer.experts.each, layer.experts.active)] if layer.experts else []
    return layer.hidden + _attention_width(layer) + sum((1 + m.gated) * m.width * count for m, count in mlps)


def _least_activations(shape: Shape, setup: Setup) -> int:
    settings, running = setup.settings, _attention_width(shape.runs[-1].layer)
    unrepeated = sum(_product_width(layer) * length for layer, length in shape.runs) // settings.pp
    # A compiler recomputes of its own accord when memory is short.
    if settings.activation_checkpointing == "none" and not setup.framework.compiler:
        width = unrepeated
    elif settings.activation_checkpointing == "offload":
        width = shape.hidden + running
    else:
        width = min(shape.layers * shape.hidden // settings.pp + running, unrepeated)
    return width * setup.tokens // settings.tp
