"""What autograd saves and allocates in PyTorch, operation by operation: in a layer, the head and the loss."""

from collections.abc import Sequence
from dataclasses import replace

from rankrun_preflight.memory.estimates.setup import FP32, Cost, Setup, Terms, chain, fullest, operation
from rankrun_preflight.memory.estimates.state import adapter_parameters
from rankrun_preflight.memory.models.shape import Attention, Experts, Layer, Matrix, Mlp, Shape, ceil_div


def layer_cost(layer: Layer, shape: Shape, setup: Setup) -> Cost:
    """The cost of one transformer layer, without activation checkpointing."""
    hidden = layer.hidden
    stream = setup.stream_tokens * hidden
    blocks = [
        _attention(part, hidden, shape, setup) for part in (layer.attention, layer.cross_attention) if part
    ]
    feed_forward = [_experts(layer.experts, hidden, setup)] if layer.experts else []
    feed_forward += [_mlp(layer.mlp, hidden, setup.tokens, setup)] if layer.mlp else []
    blocks.append(chain(*feed_forward))
    before = norm_cost(stream, setup.stream_bytes, shape, setup)
    # A layer with two norms per block has the second after the block.
    after = norm_cost(stream, setup.compute_bytes, shape, setup) if layer.norms >= 2 * len(blocks) else Cost()
    after = after.then(dropout_cost(stream, setup)) if shape.dropout else after
    costs = [chain(before, block, after) for block in blocks]
    if layer.parallel:  # the two norms save the same input, or are one norm
        costs[-1] = blocks[-1].then(after)
    residual = Terms(activations=stream * setup.stream_bytes)  # in the backward pass, its gradient
    return chain(*costs).beside(residual, residual)


def norm_cost(values: int, size: int, shape: Shape, setup: Setup) -> Cost:
    """The cost of a norm whose input values have `size` bytes. Its output counts where it is saved."""
    if setup.fused or shape.norm == "layer":
        return operation(saved=size * values, working=2 * size * values, backward=2 * size * values)
    # Eager PyTorch saves an fp32 input and, for the weight's gradient, the normalised input.
    normalised = 0
    if not setup.uses_lora:
        normalised = FP32 if shape.norm == "rms-fp32" else size
    backward = 4 * FP32 - normalised if shape.norm == "rms" else 4 * FP32
    return operation(
        saved=(FP32 + normalised) * values,
        working=(2 * FP32 + 2 * size) * values,
        backward=backward * values,
    )


def dropout_cost(values: int, setup: Setup) -> Cost:
    return operation(saved=_mask_bytes(setup) * values, backward=2 * setup.compute_bytes * values)


def weight_gradient_cost(parameters: int, setup: Setup) -> Cost:
    """A weight's part in the cost of a matmul: its cast under autocast, and its gradient."""
    cast = Terms(buffers=setup.compute_bytes * parameters if setup.autocasts else 0)
    if setup.engine == "megatron" and not setup.framework.compiler:
        return Cost()  # the matmul accumulates directly into the existing gradient
    if setup.fsdp or setup.engine == "deepspeed":
        whole = Terms(buffers=setup.compute_bytes * parameters)
        return Cost(backward=whole, remaining=whole)  # until the engine reduces it
    gradient = Terms(gradients=setup.weight_bytes * parameters)
    stays = not setup.gradients_persist and setup.settings.optimizer_step != "in-backward"
    return Cost(
        saved=cast, forward=cast, backward=gradient.plus(cast), remaining=gradient if stays else Terms()
    )


def matmul_cost(
    matrices: Sequence[Matrix], tokens: int, setup: Setup, input_saved: bool = False, copies: int = 1
) -> Cost:
    """The cost of matmuls that share one input.

    `input_saved` means that the operation before saves that input anyway. There are `copies` of each
    matrix, as for experts, and the tokens are divided among them.
    """
    size, inputs = setup.compute_bytes, matrices[0].inputs * tokens
    outputs = sum(matrix.outputs for matrix in matrices) * tokens
    from_stream = matrices[0].role not in ("o", "down")
    if setup.uses_lora:
        trained = [count for matrix in matrices if (count := adapter_parameters(matrix, setup))]
        casts_input = setup.mixed  # each fp32 adapter casts the input for itself
    else:
        trained = [matrix.parameters for matrix in matrices]
        casts_input = setup.autocasts and from_stream
    saved = 0
    if casts_input:
        saved = len(trained) * size * inputs
    elif trained and not input_saved:
        saved = size * inputs
    if from_stream and setup.engine == "megatron" and not setup.uses_lora:
        saved = saved * setup.stream_tokens // setup.tokens  # the backward pass gathers the sequence again
    activations = operation(saved, working=size * (inputs + outputs), backward=size * (inputs + outputs))
    cost = activations.plus(weight_gradient_cost(copies * sum(trained), setup))
    if setup.settings.quantization == "none" or not setup.uses_lora:
        return cost
    dequantised = Terms(buffers=size * max(matrix.parameters for matrix in matrices))
    return cost.beside(dequantised, dequantised)


def _attention(attention: Attention, hidden: int, shape: Shape, setup: Setup) -> Cost:
    tokens, size = setup.tokens, setup.compute_bytes
    *into, output = attention.matrices(hidden)
    if attention.one_projection and not setup.uses_lora:
        into = [Matrix("q", hidden, sum(matrix.outputs for matrix in into), attention.qkv_bias)]
    costs = [matmul_cost([matrix for matrix in into if matrix.inputs == hidden], tokens, setup)]
    for matrix in into:
        if matrix.inputs != hidden:  # it projects a latent, which is normalised first
            costs += [
                norm_cost(tokens * matrix.inputs, size, shape, setup),
                matmul_cost([matrix], tokens, setup),
            ]
    if attention.qk_norm:
        costs += [
            norm_cost(tokens * width, size, shape, setup)
            for width in (attention.query_width, attention.key_width)
        ]
    eager = setup.settings.attention == "eager"
    costs.append(_eager_attention(attention, setup) if eager else _flash_attention(attention, setup))
    return chain(*costs, matmul_cost([output], tokens, setup, input_saved=not eager))


def _flash_attention(attention: Attention, setup: Setup) -> Cost:
    size, queries = setup.compute_bytes, attention.query_width
    copies = attention.heads // attention.kv_heads if setup.framework.expands_kv else 1
    qkv = queries + copies * (attention.key_width + attention.value_width)
    # Values that are a slice of a fused QKV output keep the queries and keys from before RoPE alive.
    unrotated = queries + attention.key_width if attention.one_projection and attention.rotary else 0
    saved = size * (qkv + unrotated + attention.output_width) + FP32 * attention.heads
    backward = size * (qkv + attention.output_width)
    if setup.kind == "gpu":  # the queries' gradient is accumulated in fp32
        backward += FP32 * queries
    # Under context parallelism the other ranks' keys and values arrive for each pass.
    arriving = size * (qkv - queries) * (setup.settings.cp - 1)
    rotating = 3 * size * queries if attention.rotary and not setup.fused else 0
    working = size * qkv + max(rotating, size * attention.output_width)
    return operation(
        setup.tokens * saved, setup.tokens * (working + arriving), setup.tokens * (backward + arriving)
    )


def _eager_attention(attention: Attention, setup: Setup) -> Cost:
    """Attention as separate matmuls, with the whole matrix of scores in memory."""
    size = setup.compute_bytes
    scores = setup.tokens * attention.heads * setup.settings.seq_len
    qkv = setup.tokens * size * (2 * attention.query_width + attention.output_width)
    # The softmax is in fp32. The matmul with the values saves its own copy, downcast or after dropout.
    upcast, copy = (FP32, size) if size < FP32 else (0, 0)
    if attention.dropout:
        copy = size + _mask_bytes(setup)
    softmax = operation(qkv + FP32 * scores, qkv + (size + FP32 + upcast) * scores, 2 * FP32 * scores)
    outputs = setup.tokens * size * attention.output_width
    return softmax.then(operation(copy * scores, backward=size * scores + 2 * outputs))


def _mlp(mlp: Mlp, hidden: int, tokens: int, setup: Setup, copies: int = 1) -> Cost:
    *into, down = mlp.matrices(hidden)
    width = tokens * mlp.width * setup.compute_bytes
    # In tensors of the MLP's width: the projections' outputs, and what unfused operations save besides.
    saved = len(into)
    if mlp.gated and not setup.fused:
        saved += 1
    if mlp.activation == "unfused" and not setup.fused:
        saved += 3
    backward = (1 + len(into)) * width
    keeps_output = mlp.activation == "relu" and not mlp.gated
    activation = operation(saved * width, working=backward, backward=backward)
    out = matmul_cost([down], tokens, setup, input_saved=keeps_output, copies=copies)
    return chain(matmul_cost(into, tokens, setup, copies=copies), activation, out)


def _experts(experts: Experts, hidden: int, setup: Setup) -> Cost:
    """Routed experts under an even load. A token's input and output exist once for each of its experts."""
    rows = setup.tokens * experts.active
    router = matmul_cost([Matrix("router", hidden, experts.count)], setup.tokens, setup)
    scores = operation(saved=FP32 * setup.tokens * experts.count)
    each = _mlp(experts.each, hidden, rows, setup, copies=experts.count // setup.settings.expert_ways)
    outputs = rows * hidden * setup.compute_bytes
    # Eager code saves the outputs once more, in token order.
    saved = outputs if setup.fused else 2 * outputs
    return chain(router, scores, each, operation(saved, 3 * outputs, 3 * outputs))


def _mask_bytes(setup: Setup) -> int:
    """Bytes that dropout saves per value. On a CPU it saves the scaled noise instead of a mask."""
    return setup.compute_bytes if setup.kind == "cpu" else 1


# Activation checkpointing: what a layer saves when the rest is recomputed.


def checkpointed_layer_costs(layer: Layer, length: int, shape: Shape, setup: Setup) -> list[tuple[Cost, int]]:
    """The costs in a group of `length` identical layers, each with the number of layers that have it."""
    whole, kind = layer_cost(layer, shape, setup), setup.settings.activation_checkpointing
    if kind == "none":
        return [(whole, length)]
    entering = setup.stream_tokens * layer.hidden * setup.stream_bytes
    # A norm that needs no cast saves the layer's input itself.
    shared = setup.fused or shape.norm == "layer" or setup.stream_bytes == FP32
    recomputing = fullest(whole.forward, whole.backward).plus(Terms(activations=0 if shared else entering))

    def saving(size: int) -> Cost:
        saved = Terms(activations=size)
        return Cost(saved, saved.plus(whole.working), recomputing, whole.remaining, whole.working)

    if kind == "alternate":
        return [(saving(entering), length // 2), (whole, length - length // 2)]
    if kind != "selective":
        return [(saving(entering if kind == "full" else 0), length)]
    if setup.framework.selective == "all-but-scores":
        flash = layer_cost(layer, shape, replace(setup, settings=replace(setup.settings, attention="flash")))
        return [(whole._replace(saved=flash.saved), length)]
    return [(saving(entering + _matmul_output_bytes(layer, setup)), length)]


def _matmul_output_bytes(layer: Layer, setup: Setup) -> int:
    widths = [matrix.outputs for matrix in layer.matrices]
    if setup.framework.selective == "every-other-product":
        # It recomputes the experts' grouped matmuls, and saves what was sent to and from their ranks.
        sent = 2 * layer.hidden * layer.experts.active if layer.experts and setup.settings.ep > 1 else 0
        widths = [*widths[::2], sent]
    elif layer.experts:
        widths += [layer.experts.active * m.outputs for m in layer.experts.each.matrices(layer.hidden)]
    attended = sum(part.output_width for part in (layer.attention, layer.cross_attention) if part)
    # Under sequence parallelism both reduce-scatter outputs are saved too, so that they are not sent again.
    scattered = 2 * layer.hidden * setup.stream_tokens if setup.stream_tokens < setup.tokens else 0
    return setup.compute_bytes * (setup.tokens * (sum(widths) + attended) + scattered)


# The head and the cross entropy, which outweigh many layers if the vocabulary is large.


def head_cost(shape: Shape, vocabulary: int, setup: Setup) -> Cost:
    """The cost of the last norm, the head and the loss. `vocabulary` is this rank's part of it."""
    last_norm = norm_cost(setup.stream_tokens * shape.hidden, setup.stream_bytes, shape, setup)
    if not shape.has_head:
        return last_norm
    size, logits = setup.compute_bytes, setup.tokens * vocabulary
    inputs = size * setup.tokens * shape.hidden
    parameters = 0 if setup.uses_lora else shape.token_width * ceil_div(shape.vocabulary, setup.settings.tp)
    matmul = operation(0 if setup.uses_lora else inputs, working=inputs, backward=inputs)
    matmul = matmul.plus(weight_gradient_cost(parameters, setup))
    if setup.settings.loss == "fused":
        # It works in chunks about the size of its input, and has both gradients when forward ends.
        early = Terms(logits=inputs + FP32 * setup.tokens * shape.hidden, buffers=2 * size * parameters)
        return chain(last_norm, matmul, Cost(forward=early))
    if setup.settings.loss == "chunked":  # each chunk's gradient of the head is added to the sum
        matmul = matmul.beside(backward=Terms(buffers=size * parameters))
    matmul = matmul.beside(Terms(logits=size * logits), Terms(logits=size * logits))
    saved, forward, backward = (Terms(logits=int(each * logits)) for each in bytes_per_logit(setup))
    capped = Terms(logits=size * logits if shape.capped_logits else 0)
    capping = Cost(saved=capped, forward=capped.times(3), backward=capped.times(3))
    return chain(last_norm, matmul, capping, Cost(saved, forward, backward))


def bytes_per_logit(setup: Setup) -> tuple[float, float, float]:
    """Bytes per logit that the loss saves, and at the peaks of its forward and its backward pass."""
    size, kind, chunks = setup.compute_bytes, setup.settings.loss, setup.settings.loss_chunks
    upcast = FP32 if size < FP32 else 0
    shifted = setup.framework.logits == "shifted"
    if kind == "kernel" and shifted:  # a shifted copy for the kernel, and the fp32 copy that is returned
        return size, 2 * size + upcast, 2 * size
    if kind == "kernel" or (kind == "chunked" and setup.settings.compile):
        # It reads the logits without a cast, and their gradient replaces them, at once or chunk by chunk.
        return size, size, size + size / chunks
    if kind == "chunked":
        return FP32, size + FP32 + upcast / chunks, FP32 + 2 * FP32 / chunks
    if setup.framework.logits == "in-place":
        return FP32, size + FP32, size + FP32
    # Forward holds the logits, an fp32 copy and the log-softmax. Backward holds the log-softmax and two
    # gradients. A vocabulary-parallel softmax runs as separate operations, which take one more copy.
    unfused = FP32 if setup.vocabulary_ways > 1 else 0
    shifted_copy = FP32 if shifted else 0
    return FP32, size + upcast + shifted_copy + FP32 + unfused, 3 * FP32 + unfused
