"""What autograd keeps and allocates in one transformer layer, operation by operation."""

from collections.abc import Sequence

from ..models.shape import Attention, Experts, Layer, Matrix, Mlp, Shape
from ..terms import Terms
from .cost import Cost, chain, operation
from .holding import adapter_parameters
from .setup import FP32, Setup


def layer_cost(layer: Layer, shape: Shape, setup: Setup) -> Cost:
    hidden = layer.hidden
    stream = setup.stream_tokens * hidden
    blocks = [
        _attention(part, hidden, shape, setup) for part in (layer.attention, layer.cross_attention) if part
    ]
    feed_forward = [_experts(layer.experts, hidden, setup)] if layer.experts else []
    feed_forward += [_mlp(layer.mlp, hidden, setup.tokens, setup)] if layer.mlp else []
    blocks.append(chain(*feed_forward))
    before = norm(stream, setup.stream_bytes, shape, setup)
    # Norms beyond one for each block stand after the block.
    after = norm(stream, setup.compute_bytes, shape, setup) if layer.norms >= 2 * len(blocks) else Cost()
    after = after.then(dropout(stream, setup)) if shape.dropout else after
    costs = [chain(before, block, after) for block in blocks]
    if layer.parallel:  # the norms keep the same input, or are one norm
        costs[-1] = blocks[-1].then(after)
    residual = Terms(activations=stream * setup.stream_bytes)  # or, going back, its gradient
    return chain(*costs).beside(residual, residual)


def norm(values: int, size: int, shape: Shape, setup: Setup) -> Cost:
    """`size` is the bytes of one input value. The output is counted by what keeps it."""
    if setup.fused or shape.norm == "layer":
        return operation(kept=size * values, working=2 * size * values, backward=2 * size * values)
    # Written out in eager PyTorch, it keeps an fp32 input and, for its weight's gradient, the normalised one.
    normalised = 0 if setup.adapts else FP32 if shape.norm == "rms-fp32" else size
    return operation(
        kept=(FP32 + normalised) * values,
        working=(2 * FP32 + 2 * size) * values,
        backward=(4 * FP32 - normalised * (shape.norm == "rms")) * values,
    )


def dropout(values: int, setup: Setup) -> Cost:
    return operation(kept=_mask_bytes(setup) * values, backward=2 * setup.compute_bytes * values)


def weight_gradient(parameters: int, setup: Setup) -> Cost:
    """A weight's part in a product: its cast under autocast, and its gradient."""
    cast = Terms(buffers=setup.compute_bytes * parameters * setup.autocasts)
    if setup.engine == "megatron" and not setup.framework.compiler:
        return Cost()  # the product adds straight into the gradient that is there
    if setup.fsdp or setup.engine == "deepspeed":
        whole = Terms(buffers=setup.compute_bytes * parameters)
        return Cost(backward=whole, left=whole)  # until the engine reduces it
    gradient = Terms(gradients=setup.weight_bytes * parameters)
    stays = not setup.gradients_stay and setup.settings.optimizer_step != "in-backward"
    return Cost(kept=cast, forward=cast, backward=gradient.plus(cast), left=gradient if stays else Terms())


def products(
    matrices: Sequence[Matrix], tokens: int, setup: Setup, input_kept: bool = False, copies: int = 1
) -> Cost:
    """Products of one input, which is `input_kept` if the operation before keeps it anyway.

    There are `copies` of each matrix, among which the tokens are dealt.
    """
    size, inputs = setup.compute_bytes, matrices[0].inputs * tokens
    outputs = sum(matrix.outputs for matrix in matrices) * tokens
    from_stream = matrices[0].role not in ("o", "down")
    if setup.adapts:
        adapted = [matrix for matrix in matrices if adapter_parameters(matrix, setup)]
        parameters = sum(adapter_parameters(matrix, setup) for matrix in adapted)
        # An fp32 adapter casts the input for itself.
        inputs_kept = len(adapted) if setup.mixed else bool(adapted) and not input_kept
    else:
        parameters = sum(matrix.parameters for matrix in matrices)
        inputs_kept = len(matrices) if setup.autocasts and from_stream else not input_kept
    kept = inputs_kept * size * inputs
    if from_stream and setup.engine == "megatron" and not setup.adapts:
        kept = kept * setup.stream_tokens // setup.tokens  # it gathers the sequence again on the way back
    activations = operation(kept, working=size * (inputs + outputs), backward=size * (inputs + outputs))
    cost = activations.plus(weight_gradient(copies * parameters, setup))
    if setup.settings.quantization == "none" or (setup.trains and not setup.adapts):
        return cost
    unpacked = Terms(buffers=size * max(matrix.parameters for matrix in matrices) * setup.trains)
    return cost.beside(unpacked, unpacked)


def _attention(attention: Attention, hidden: int, shape: Shape, setup: Setup) -> Cost:
    tokens, size = setup.tokens, setup.compute_bytes
    *into, output = attention.matrices(hidden)
    if attention.one_projection and not setup.adapts:
        into = [Matrix("q", hidden, sum(matrix.outputs for matrix in into), attention.qkv_bias)]
    costs = [products([matrix for matrix in into if matrix.inputs == hidden], tokens, setup)]
    for matrix in into:
        if matrix.inputs != hidden:  # out of a latent, which is normalised first
            costs += [norm(tokens * matrix.inputs, size, shape, setup), products([matrix], tokens, setup)]
    if attention.qk_norm:
        costs += [
            norm(tokens * width, size, shape, setup) for width in (attention.query_width, attention.key_width)
        ]
    eager = setup.settings.attention == "eager"
    costs.append(_scores_kept(attention, setup) if eager else _flash(attention, setup))
    return chain(*costs, products([output], tokens, setup, input_kept=not eager))


def _flash(attention: Attention, setup: Setup) -> Cost:
    size, queries = setup.compute_bytes, attention.query_width
    copies = attention.heads // attention.kv_heads if setup.framework.expands_kv else 1
    qkv = queries + copies * (attention.key_width + attention.value_width)
    # Values that are a slice of one product hold on to the queries and keys as they were before rotation.
    unrotated = queries + attention.key_width if attention.one_projection and attention.rotary else 0
    kept = size * (qkv + unrotated + attention.output_width) + FP32 * attention.heads
    # On a GPU the queries' gradient is summed in fp32.
    backward = size * (qkv + attention.output_width) + FP32 * queries * (setup.kind == "gpu")
    # Under context parallelism the other ranks' keys and values arrive for each pass.
    arriving = size * (qkv - queries) * (setup.settings.cp - 1)
    rotating = 3 * size * queries * (attention.rotary and not setup.fused)
    working = size * qkv + max(rotating, size * attention.output_width)
    return operation(
        setup.tokens * kept, setup.tokens * (working + arriving), setup.tokens * (backward + arriving)
    )


def _scores_kept(attention: Attention, setup: Setup) -> Cost:
    """Attention as separate products, with every query's score for every key in memory."""
    size = setup.compute_bytes
    scores = setup.tokens * attention.heads * setup.settings.seq_len
    qkv = setup.tokens * size * (2 * attention.query_width + attention.output_width)
    # The softmax is in fp32, and the product with the values keeps its own, narrower or dropped-out, copy.
    copy = size + _mask_bytes(setup) if attention.dropout else size * (size < FP32)
    softmax = operation(
        qkv + FP32 * scores, qkv + (size + FP32 + FP32 * (size < FP32)) * scores, 2 * FP32 * scores
    )
    outputs = setup.tokens * size * attention.output_width
    return softmax.then(operation(copy * scores, backward=size * scores + 2 * outputs))


def _mlp(mlp: Mlp, hidden: int, tokens: int, setup: Setup, copies: int = 1) -> Cost:
    *into, down = mlp.matrices(hidden)
    width = tokens * mlp.width * setup.compute_bytes
    eager = not setup.fused
    # In widths: a gate and its partner, or one tensor; then what separate operations keep besides.
    kept = 2 + eager if mlp.gated else 1
    kept += 3 * (eager and mlp.activation == "spelled-out")
    backward = (2 + mlp.gated) * width
    keeps_output = mlp.activation == "relu" and not mlp.gated
    activation = operation(kept * width, working=backward, backward=backward)
    out = products([down], tokens, setup, input_kept=keeps_output, copies=copies)
    return chain(products(into, tokens, setup, copies=copies), activation, out)


def _experts(experts: Experts, hidden: int, setup: Setup) -> Cost:
    """With an even load. A token's row is copied for each of its experts, and so is their output."""
    rows = setup.tokens * experts.active
    router = products([Matrix("router", hidden, experts.count)], setup.tokens, setup)
    scores = operation(kept=FP32 * setup.tokens * experts.count)
    each = _mlp(experts.each, hidden, rows, setup, copies=experts.count // setup.settings.expert_ways)
    outputs = rows * hidden * setup.compute_bytes
    # Eager code keeps them once more, in the order of the tokens.
    return chain(router, scores, each, operation((1 + (not setup.fused)) * outputs, 3 * outputs, 3 * outputs))


def _mask_bytes(setup: Setup) -> int:
    """On a CPU dropout keeps the scaled noise, not a mask."""
    return setup.compute_bytes if setup.kind == "cpu" else 1
