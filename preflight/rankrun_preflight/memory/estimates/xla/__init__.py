"""What XLA needs on one chip for a JAX training step in the style of MaxText.

The terms are those of the TPU compiler's buffer assignment, whose total decides whether a step compiles.
"""

from dataclasses import replace

from rankrun_preflight.memory.settings import Settings

from ...models.shape import Shape
from ...terms import Terms, fullest
from ..setup import HALF
from . import activations, state
from .state import Chip


def training_peaks(shape: Shape, settings: Settings) -> dict[str, Terms]:
    """With room to spare, when the compiler schedules for speed.

    The state is donated and the update is fused, so it works in place. Offloaded weights come back whole
    for the forward pass, and offloaded moments for the update.
    """
    chip = Chip(shape, settings)
    weights, moments, accumulator = state.weights(chip), state.moments(chip), state.accumulator(chip)
    throughout = Terms(
        weights=weights,
        gradients=accumulator,
        optimizer=moments * (settings.offload == "none"),
        activations=activations.saved(chip),
        buffers=state.casts(chip),
    )
    return {
        "forward": throughout.plus(_at_the_loss(chip)),
        "backward": throughout.plus(_in_the_backward_scan(chip)),
        "optimizer step": Terms(weights, accumulator + state.gradient_size(chip) * chip.trained(2), moments),
    }


def least_peak(shape: Shape, settings: Settings) -> Terms:
    """What the compiler cannot get under, however it reschedules and computes things again."""
    chip = Chip(shape, replace(settings, grad_accum=0))
    saved = activations.least_saved(chip)
    logits = HALF * activations.logit_count(chip) * (settings.loss != "fused")
    scores = max(activations.scores(chip, layer) for layer, _ in chip.runs) * HALF // chip.compute_size
    # Clipping by the global norm needs every gradient before any update. They can wait in 16 bits, and
    # need not meet the activations unless the layers are scanned.
    gradients = HALF * chip.trained(1) * (settings.offload != "weights")
    arguments = Terms(
        weights=state.weights(chip) * (settings.offload != "weights"),
        optimizer=state.moments(chip) * (settings.offload == "none"),
    )
    at_the_loss, in_attention = Terms(activations=saved, logits=logits), Terms(activations=saved + scores)
    return arguments.plus(fullest(at_the_loss, in_attention, Terms(gradients=gradients)))


def _tuned_for_memory(chip: Chip) -> bool:
    """Offloading is taken to come with the flags of MaxText's leanest recipe for it.

    They make the scheduler track memory, and turn off the matmuls that overlap with their own all-gather.
    """
    return chip.settings.activation_checkpointing == "offload"


def _at_the_loss(chip: Chip) -> Terms:
    """What is only ever multiplied, the head and the logits' gradient, is in bf16 at any precision."""
    count, head = activations.logit_count(chip), HALF * chip.head
    logits, gradient = chip.compute_size * count, HALF * count
    ends = 2 * activations.hidden_state(chip)  # the last layer's output, and its gradient
    if _tuned_for_memory(chip):  # the logits' gradient is fused, but the head's is whole
        return Terms(activations=ends, logits=logits, buffers=2 * head)
    summed = chip.weight_size * chip.head * _tiles(chip)  # the tiles' gradients of the head, still whole
    return Terms(activations=ends, logits=logits + gradient, buffers=head + summed)


def _in_the_backward_scan(chip: Chip) -> Terms:
    layers = (
        Terms(activations=activations.working_set(chip, layer), buffers=state.layer_weights(chip, layer))
        for layer, _ in chip.runs
    )
    return fullest(*layers).plus(_left_by_the_head(chip))._replace(gradients=state.stacked_gradients(chip))


def _left_by_the_head(chip: Chip) -> Terms:
    """Only the update needs the head's gradient, so the scheduler leaves work on it until after the scan."""
    if chip.settings.lora_rank:
        return Terms()
    if _tuned_for_memory(chip) or _tiles(chip):
        return Terms(buffers=HALF * chip.head)  # not yet scattered
    return Terms(logits=HALF * activations.logit_count(chip))  # not yet multiplied


def _tiles(chip: Chip) -> bool:
    return chip.settings.loss in ("chunked", "fused")
