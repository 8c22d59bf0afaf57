"""The peaks of a PyTorch training step on one pipeline stage."""

from ..models.shape import Shape
from ..terms import Terms, fullest
from .blocks import dropout, weight_gradient
from .cost import Cost, chain
from .engines import after_layers, as_root, as_unit, standing_buffers, step_buffers
from .holding import Stage, at_rest, gradient_bytes, trained
from .loss import head_cost
from .recomputing import layer_costs
from .setup import FP32, Setup


def training_peaks(shape: Shape, stage: Stage, setup: Setup) -> dict[str, Terms]:
    rest = at_rest(stage.held, setup)._replace(
        buffers=standing_buffers(stage, setup) + _wide_moments(stage, setup)
    )
    body = chain(
        Cost(),
        *(
            as_unit(cost, layer, setup).repeated(count)
            for layer, length in stage.runs
            for cost, count in layer_costs(layer, length, shape, setup)
        ),
    )
    whole = _embedding_cost(shape, stage, setup).then(body) if stage.first else body
    if stage.last:
        whole = whole.then(after_layers(head_cost(shape, stage.vocabulary, setup), stage, setup))
    whole = as_root(whole, stage, setup)
    earlier = Terms(activations=int(body.kept.activations * (_in_flight(stage, setup) - 1)))
    forward = whole.forward.plus(Terms(buffers=_cached_casts(stage, setup)))
    return {
        "forward": rest.plus(earlier).plus(forward),
        "backward": rest.plus(earlier).plus(whole.backward),
        "optimizer step": rest._replace(
            gradients=gradient_bytes(stage.held, setup), buffers=rest.buffers + step_buffers(stage, setup)
        ),
    }


def _embedding_cost(shape: Shape, stage: Stage, setup: Setup) -> Cost:
    values = setup.stream_tokens * shape.hidden
    masked = dropout(values, setup) if shape.dropout else Cost()
    if setup.adapts:
        return masked
    gradient = weight_gradient(stage.embedding.own, setup)
    table = Terms(gradients=setup.stream_bytes * stage.vocabulary * shape.token_width)
    if shape.tied and shape.has_head and stage.last:
        # The head's gradient has waited all along; this one comes to it, and their sum is a third.
        lookup = Cost(backward=Terms(buffers=2 * table.total))
    else:
        lookup = Cost(backward=fullest(table, gradient.left), left=gradient.left)
    return lookup.then(masked)


def _in_flight(stage: Stage, setup: Setup) -> float:
    """Micro-batches whose activations the stage holds at once, under 1F1B or its interleaved form."""
    settings, later = setup.settings, setup.settings.pp - 1 - stage.index
    if settings.virtual_stages == 1 or settings.pp == 1:
        return min(setup.micro_batches, later + 1)
    chunks = 2 * later + (settings.virtual_stages - 1) * settings.pp + 1
    return max(1, min(setup.micro_batches, chunks / settings.virtual_stages))


def _wide_moments(stage: Stage, setup: Setup) -> int:
    """8-bit Adam is unstable on embeddings, so the usual practice keeps their two moments in fp32."""
    applies = setup.settings.optimizer == "adam-8bit" and setup.settings.offload == "none"
    return 2 * (FP32 - 1) * trained(stage.embedding, setup, 1) * applies


def _cached_casts(stage: Stage, setup: Setup) -> int:
    """Autocast holds each weight's cast until the forward pass ends, even in a checkpointed layer."""
    recomputes = setup.settings.activation_checkpointing != "none"
    return setup.compute_bytes * (stage.held.matrices + stage.held.experts) * (setup.autocasts and recomputes)
