"""What DDP, FSDP, DeepSpeed and Megatron allocate to move weights and gradients between ranks."""

from ..models.shape import Layer
from ..terms import Terms, fullest
from .cost import Cost
from .holding import Held, Stage, gathered_bytes, gradient_bytes, held_in, trained
from .setup import FP32, Setup

# DeepSpeed's defaults, in parameters: reduce_bucket_size, and sub_group_size and stage3_max_live_parameters.
_DEEPSPEED_BUCKET = 500_000_000
_DEEPSPEED_GROUP = 1_000_000_000


def as_unit(cost: Cost, layer: Layer, setup: Setup) -> Cost:
    """A layer whose weights are gathered for each pass, and whose gradients are then reduced."""
    if not (setup.fsdp or setup.engine == "deepspeed"):
        return cost
    held = held_in(layer, setup)
    reduced = Terms(gradients=0 if setup.gradients_stay else gradient_bytes(held, setup))
    whole = _gathered(held, setup)
    if setup.engine == "deepspeed":
        return cost._replace(left=reduced).beside(whole, whole)
    outgoing = outgoing_gradients(held, setup)
    # FSDP2 copies weights out of the buffer that they arrive in; FSDP1 uses them in place.
    arriving = whole.times(2 if setup.engine == "fsdp2" else 1)
    backward = fullest(cost.backward.plus(whole), cost.left.plus(outgoing))
    cost = cost._replace(backward=backward, left=reduced)
    if setup.engine == "fsdp1" and setup.adapts:
        # The hook that frees frozen weights holds each layer's input and its gradient until the pass ends.
        hooked = Terms(activations=2 * setup.stream_bytes * setup.stream_tokens * layer.hidden)
        cost = cost._replace(left=cost.left.plus(hooked))
    if _reshards(setup):
        # The next layer is prefetched, and the last one's gradients are still on their way.
        return cost.beside(whole.plus(arriving), whole.plus(outgoing))
    return cost._replace(kept=cost.kept.plus(whole)).beside(arriving, outgoing)


def as_root(cost: Cost, stage: Stage, setup: Setup) -> Cost:
    """The embedding and the head, which FSDP keeps whole from the start of a step to its end."""
    if setup.engine == "deepspeed":
        whole = _gathered(stage.larger_end, setup)
        return cost.beside(whole, whole)
    if not setup.fsdp:
        return cost
    whole = _gathered(stage.ends, setup)
    cost = cost.beside(whole, whole)
    reducing = cost.left.plus(outgoing_gradients(stage.ends, setup))
    return cost._replace(backward=fullest(cost.backward, reducing))


def after_layers(head: Cost, stage: Stage, setup: Setup) -> Cost:
    """While the head runs, FSDP has kept the last layer whole, or prefetches it."""
    if not (setup.fsdp and stage.runs and _reshards(setup)):
        return head
    whole = _gathered(held_in(stage.runs[-1].layer, setup), setup)
    return head.beside(whole, whole)


def standing_buffers(stage: Stage, setup: Setup) -> int:
    """Those that are there throughout."""
    settings, count = setup.settings, trained(stage.held, setup)
    if setup.framework.compiler:  # the graph makes a micro-batch's gradients before it adds them up
        return setup.gradient_bytes * count
    if setup.fsdp:  # in a pipeline, gradients are summed whole and reduced after the last micro-batch
        return setup.weight_bytes * count * (settings.pp > 1 and setup.shards(2) > 1)
    if setup.engine == "ddp":  # its buckets are a second copy of the gradients
        return setup.gradient_bytes * count * (settings.replicas > 1)
    if setup.engine == "deepspeed":
        live = min(_DEEPSPEED_GROUP, stage.held.own) * (settings.zero == 3)
        return setup.compute_bytes * (min(_DEEPSPEED_BUCKET, count) + live)
    if setup.engine == "megatron":
        # Transformer Engine hands autograd a stand-in for each shape of gradient, and keeps it.
        shapes = {(m.inputs, m.outputs) for layer, _ in stage.runs for m in layer.matrices if m.role != "up"}
        gates = sum(m.parameters for layer, _ in stage.runs[:1] for m in layer.matrices if m.role == "up")
        return setup.compute_bytes * (sum(rows * columns for rows, columns in shapes) + gates)
    return 0


def step_buffers(stage: Stage, setup: Setup) -> int:
    """The optimizer's temporaries."""
    settings, count = setup.settings, trained(stage.held, setup, 1)
    if settings.offload != "none":
        return 0
    size, widened = setup.master_bytes or setup.weight_bytes, 0
    if setup.gradient_bytes < setup.master_bytes:  # the step needs them in fp32
        count = min(count, _DEEPSPEED_GROUP) if settings.zero == 3 else count
        widened = FP32 * count
    if settings.optimizer not in ("adam", "adamw") or settings.optimizer_step in ("fused", "in-backward"):
        return widened
    if settings.optimizer_step == "foreach":
        return widened + size * count  # the denominators, all at once
    # One tensor's root and its quotient, while the last tensor's is still alive.
    sizes = [matrix.parameters for layer, _ in stage.runs for matrix in layer.matrices]
    largest = 0 if setup.adapts else max(stage.embedding.own, stage.head.own, *sizes)
    return widened + 2 * size * largest // setup.shards(1)


def _reshards(setup: Setup) -> bool:
    """In a pipeline the weights stay whole, or every micro-batch would gather them again."""
    return setup.settings.zero == 3 and setup.settings.pp == 1


def _gathered(held: Held, setup: Setup) -> Terms:
    moves = setup.shards(3) > 1 or setup.settings.offload == "weights"
    return Terms(buffers=gathered_bytes(held, setup) * (moves or (setup.fsdp and setup.mixed)))


def outgoing_gradients(held: Held, setup: Setup) -> Terms:
    """The copy of a unit's gradients that is reduced and scattered."""
    narrow = setup.settings.gradient_precision == "16-bit"
    size = setup.compute_bytes if narrow else setup.weight_bytes
    return Terms(buffers=size * trained(held, setup) * (setup.shards(2) > 1 or setup.mixed))
