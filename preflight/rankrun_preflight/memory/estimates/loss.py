"""The head and the cross entropy, which for a large vocabulary outweigh many layers."""

from ..models.shape import Shape, share
from ..terms import Terms
from .blocks import norm, weight_gradient
from .cost import Cost, chain, operation
from .setup import FP32, Setup


def head_cost(shape: Shape, vocabulary: int, setup: Setup) -> Cost:
    """`vocabulary` is the part of it that this rank scores."""
    last_norm = norm(setup.stream_tokens * shape.hidden, setup.stream_bytes, shape, setup)
    if not shape.has_head:
        return last_norm
    size, logits = setup.compute_bytes, setup.tokens * vocabulary
    inputs = size * setup.tokens * shape.hidden
    parameters = 0 if setup.adapts else shape.token_width * share(shape.vocabulary, setup.settings.tp)
    product = operation(0 if setup.adapts else inputs, working=inputs, backward=inputs)
    product = product.plus(weight_gradient(parameters, setup))
    if setup.settings.loss == "fused":
        # It works through chunks about the size of its input, and has both gradients by the end.
        early = Terms(logits=inputs + FP32 * setup.tokens * shape.hidden, buffers=2 * size * parameters)
        return chain(last_norm, product, Cost(forward=early))
    if setup.settings.loss == "chunked":  # each chunk's gradient of the head is added to the sum
        product = product.beside(backward=Terms(buffers=size * parameters))
    product = product.beside(Terms(logits=size * logits), Terms(logits=size * logits))
    kept, forward, backward = (Terms(logits=int(each * logits)) for each in bytes_a_logit(setup))
    capped = Terms(logits=size * logits * shape.capped_logits)
    capping = Cost(kept=capped, forward=capped.times(3), backward=capped.times(3))
    return chain(last_norm, product, capping, Cost(kept, forward, backward))


def bytes_a_logit(setup: Setup) -> tuple[float, float, float]:
    """What the loss keeps, and the peaks of its forward and its backward pass."""
    size, kind, chunks = setup.compute_bytes, setup.settings.loss, setup.settings.loss_chunks
    widened = FP32 * (size < FP32)
    shifted = setup.framework.logits == "shifted"
    if kind == "kernel" and shifted:  # a shifted copy for the kernel, and the fp32 copy that is returned
        return size, 2 * size + widened, 2 * size
    if kind == "kernel" or (kind == "chunked" and setup.settings.compile):
        # It reads the logits as they are; their gradient takes their place, at once or chunk by chunk.
        return size, size, size + size / chunks
    if kind == "chunked":
        return FP32, size + FP32 + widened / chunks, FP32 + 2 * FP32 / chunks
    if setup.framework.logits == "in-place":
        return FP32, size + FP32, size + FP32
    # The logits, an fp32 copy and the log-softmax; then the log-softmax and two gradients. Split over
    # ranks, the softmax is spelled out in separate operations, which take one more copy.
    spelled_out = FP32 * (setup.vocabulary_ways > 1)
    return FP32, size + widened + FP32 * (1 + shifted) + spelled_out, 3 * FP32 + spelled_out
