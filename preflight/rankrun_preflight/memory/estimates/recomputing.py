"""Activation checkpointing: what a layer keeps when the rest is computed again."""

from dataclasses import replace

from ..models.shape import Layer, Shape
from ..terms import Terms, fullest
from .blocks import layer_cost
from .cost import Cost
from .setup import FP32, Setup


def layer_costs(layer: Layer, length: int, shape: Shape, setup: Setup) -> list[tuple[Cost, int]]:
    """The cost of each layer in a run, with the number of layers that have it."""
    whole, kind = layer_cost(layer, shape, setup), setup.settings.activation_checkpointing
    if kind == "none":
        return [(whole, length)]
    entering = setup.stream_tokens * layer.hidden * setup.stream_bytes
    # A norm that needs no cast keeps the layer's input itself.
    shared = setup.fused or shape.norm == "layer" or setup.stream_bytes == FP32
    again = fullest(whole.forward, whole.backward).plus(Terms(activations=0 if shared else entering))

    def keeping(size: int) -> Cost:
        kept = Terms(activations=size)
        return Cost(kept, kept.plus(whole.working), again, whole.left, whole.working)

    if kind == "alternate":
        return [(keeping(entering), length // 2), (whole, length - length // 2)]
    if kind != "selective":
        return [(keeping(entering if kind == "full" else 0), length)]
    if setup.framework.selective == "all-but-scores":
        flash = layer_cost(layer, shape, replace(setup, settings=replace(setup.settings, attention="flash")))
        return [(whole._replace(kept=flash.kept), length)]
    return [(keeping(entering + _product_outputs(layer, setup)), length)]


def _product_outputs(layer: Layer, setup: Setup) -> int:
    widths = [matrix.outputs for matrix in layer.matrices]
    if setup.framework.selective == "every-other-product":
        # It repeats the experts' grouped products, and keeps what was sent to and from their ranks.
        sent = 2 * layer.hidden * layer.experts.active * (setup.settings.ep > 1) if layer.experts else 0
        widths = [*widths[::2], sent]
    elif layer.experts:
        widths += [layer.experts.active * m.outputs for m in layer.experts.each.matrices(layer.hidden)]
    attended = sum(part.output_width for part in (layer.attention, layer.cross_attention) if part)
    # Under sequence parallelism the two scattered sums are kept too, so that they are not sent again.
    scattered = 2 * layer.hidden * setup.stream_tokens * (setup.stream_tokens < setup.tokens)
    return setup.compute_bytes * (setup.tokens * (sum(widths) + attended) + scattered)
