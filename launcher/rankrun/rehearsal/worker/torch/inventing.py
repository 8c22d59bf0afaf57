"""The results of an operator that is too large to run."""

from functools import lru_cache
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten

from rankrun.rehearsal.worker.torch.outlines import Outline, Output
from rankrun.rehearsal.worker.torch.storages import facts_of, hollow_storage

# The most elements that a tensor may have, and still have values. Tokens, masks and indices need more.
SMALL_FLOATS, SMALL_OTHERS = 1 << 16, 1 << 23
# What these give for healthy numbers. Every other test of them is false, and every other integer 0.
_ONES = {"all", "isfinite", "isclose", "sum", "count_nonzero", "ones", "ones_like", "new_ones"}


def invented(operator: Any, outline: Outline, inputs: list[Any]) -> Any:
    name = operator.overloadpacket.__name__
    results = [_tensor(name, each, inputs) if isinstance(each, Output) else each for each in outline.outputs]
    return results[0] if outline.structure.is_leaf() else tree_unflatten(results, outline.structure)


def _tensor(operation: str, output: Output, inputs: list[Any]) -> Any:
    if output.source is not None:
        source = inputs[output.source]
        if not output.is_source:
            return source.as_strided(output.shape, output.strides, source.storage_offset() + output.offset)
        if source.shape != output.shape:  # an `out` argument that had to grow
            source.set_(_fresh(operation, output))
        return source
    return _fresh(operation, output)


def _fresh(operation: str, output: Output) -> Any:
    count, dtype = output.size // output.dtype.itemsize, output.dtype
    is_float = dtype.is_floating_point or dtype.is_complex
    if count > (SMALL_FLOATS if is_float else SMALL_OTHERS):
        storage = hollow_storage(output.size)
        return torch.empty(0, dtype=dtype, device="cpu").set_(
            storage, output.offset, output.shape, output.strides
        )
    tensor = torch.empty_strided(output.shape, output.strides, dtype=dtype, device="cpu")
    if is_float and tensor.numel() > 1 and tensor.is_contiguous():
        tensor.view(-1).copy_(_plausible()[: tensor.numel()])
    else:
        tensor.fill_(is_float or operation in _ONES)
    facts_of(tensor).imaginary = True
    return tensor


@lru_cache(maxsize=1)
def _plausible() -> Any:
    """Finite, positive, all different, and the same on every rank."""
    generator = torch._C.Generator().manual_seed(0)
    return torch.rand(SMALL_FLOATS, generator=generator, dtype=torch.float32, device="cpu") + 0.5
