"""What a JAX training step holds on one chip for its tokens, under XLA."""

from ...models.shape import Attention, Layer, Mlp, share
from ..setup import FP32
from .state import Chip

_LANES = 128  # a TPU pads an array's last dimension to a multiple of this


def tokens(chip: Chip) -> int:
    """Of one micro-batch."""
    return chip.settings.micro_batch * share(chip.settings.seq_len, chip.settings.cp)


def hidden_state(chip: Chip) -> int:
    """Between layers, TP splits it."""
    return chip.compute_size * tokens(chip) * share(chip.shape.hidden, chip.settings.tp)


def logit_count(chip: Chip) -> int:
    """Values in one copy. The cast to fp32 and the softmax are fused into whatever reads them."""
    settings = chip.settings
    rows = tokens(chip) * _micro_batches(chip) // settings.pp
    if settings.loss in ("chunked", "fused"):
        rows = share(rows, settings.loss_chunks)
    return chip.shape.has_head * rows * share(chip.shape.vocabulary, settings.tp)


def saved(chip: Chip) -> int:
    """What the forward scan stacks for the backward scan. A pipeline keeps it for every micro-batch."""
    total = sum(length * _saved_by(chip, layer) for layer, length in chip.runs)
    return total * _micro_batches(chip) // chip.settings.pp


def least_saved(chip: Chip) -> int:
    """Without what depends on choices that no setting tells: padding, routing, and a pipeline's schedule.

    Policies differ in what else they name, and without one XLA is free to choose.
    """
    kept = chip.settings.activation_checkpointing != "offload"
    return kept * chip.shape.layers * hidden_state(chip) // chip.settings.pp


def _projections(chip: Chip, layer: Layer) -> int:
    """Queries, keys and values."""
    attention = layer.attention
    heads = attention.heads + attention.kv_heads
    width = heads * _padded(attention.head_dim) + attention.kv_heads * _padded(_value_dim(attention))
    return chip.compute_size * tokens(chip) * width


def scores(chip: Chip, layer: Layer) -> int:
    """One copy of the attention matrix, which the splash kernel never makes."""
    if chip.settings.attention == "flash":
        return 0
    return chip.compute_size * tokens(chip) * layer.attention.heads * chip.settings.seq_len


def working_set(chip: Chip, layer: Layer) -> int:
    """One layer at the height of its backward pass, when it has been computed again."""
    # Its input, the sum after attention, the norm of each, and the gradient that came in. TP gathers them.
    hidden = 5 * chip.compute_size * tokens(chip) * layer.hidden
    around_attention = _projections(chip, layer) + _attended(chip, layer) + _gathered_keys(chip, layer)
    # The gradient of each first product is written beside it.
    feed_forward = 2 * _first_products(chip, layer) + _dispatched(chip, layer)
    # Probabilities are held through the MLP. Their gradient comes once that is freed, and is copied into
    # another layout if heads are grouped.
    matrix = scores(chip, layer)
    grouped = layer.attention.kv_heads < layer.attention.heads
    return hidden + around_attention + matrix + max(feed_forward, (1 + grouped) * matrix)


def _saved_by(chip: Chip, layer: Layer) -> int:
    hidden, policy = hidden_state(chip), chip.settings.activation_checkpointing
    if policy in ("offload", "full"):
        return hidden * (policy == "full")
    if policy == "selective":  # the input and every product but the last, which nothing needs
        # Of the experts, MaxText names the gate's product, and the outputs that the router's gradient needs.
        routed = _routed_rows(chip, layer) * (layer.experts.each.width + layer.hidden) if layer.experts else 0
        products = chip.compute_size * (tokens(chip) * _first_width(layer.mlp) + routed)
        return 2 * hidden + _projections(chip, layer) + products
    # A scan keeps all that autodiff asks for: each norm's input in fp32 with its result before and after
    # scaling, and for every first product two more tensors of the activation function.
    norms = layer.norms * (hidden * FP32 // chip.compute_size + 2 * hidden)
    attention = _projections(chip, layer) + 2 * _attention_output(chip, layer) + 2 * scores(chip, layer)
    everything = norms + attention + 3 * _first_products(chip, layer) + _dispatched(chip, layer)
    return (everything + hidden) // 2 if policy == "alternate" else everything


def _attention_output(chip: Chip, layer: Layer) -> int:
    return chip.compute_size * tokens(chip) * layer.attention.heads * _padded(_value_dim(layer.attention))


def _attended(chip: Chip, layer: Layer) -> int:
    """The output, and the kernel's log-sum-exp, which fills a row of lanes for each head."""
    sums = FP32 * tokens(chip) * layer.attention.heads * _LANES
    return _attention_output(chip, layer) + sums * (chip.settings.attention == "flash")


def _gathered_keys(chip: Chip, layer: Layer) -> int:
    """Context parallelism brings the other chips' keys and values."""
    width = layer.attention.key_width + layer.attention.value_width
    return chip.compute_size * tokens(chip) * width * (chip.settings.cp - 1)


def _first_products(chip: Chip, layer: Layer) -> int:
    routed = _routed_rows(chip, layer) * _first_width(layer.experts.each) if layer.experts else 0
    return chip.compute_size * (tokens(chip) * _first_width(layer.mlp) + routed)


def _first_width(mlp: Mlp | None) -> int:
    """Of what the gate and up projections give."""
    return mlp.width * (1 + mlp.gated) if mlp else 0


def _dispatched(chip: Chip, layer: Layer) -> int:
    """Tokens sorted by expert, the experts' outputs, and the gradient of those."""
    return 3 * chip.compute_size * _routed_rows(chip, layer) * layer.hidden


def _routed_rows(chip: Chip, layer: Layer) -> int:
    """Shapes are static, so without dropping there must be room for the whole EP group's tokens."""
    return tokens(chip) * layer.experts.active * chip.settings.ep if layer.experts else 0


def _micro_batches(chip: Chip) -> int:
    """In flight at once."""
    settings = chip.settings
    return (settings.grad_accum or settings.pp) if settings.pp > 1 else 1


def _value_dim(attention: Attention) -> int:
    return attention.value_width // attention.kv_heads


def _padded(size: int) -> int:
    return share(size, _LANES) * _LANES
