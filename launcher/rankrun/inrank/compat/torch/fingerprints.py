"""Takes checksums of tensors without waiting for their device.

On a GPU, each costs one integer sum and two small copies to pinned memory, queued on the current stream. The
results are read at a later step, once an event says that they have arrived.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...observations import WINDOW, checksum

# Of a larger tensor, only this much is summed.
_MAX_BYTES = 64 << 20
_MAX_TENSORS, _MAX_DEPTH = 8, 4
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_SLOT_BYTES = 8 * (1 + WINDOW)
# Each tensor's checksum, with the numbers from its middle.
Results = Sequence["tuple[str, Any]"]
unfinished: "deque[tuple[list[Any], Callable[[], None]]]" = deque()


@contextlib.contextmanager
def unseen() -> "Iterator[None]":
    """Hides what the block does from the script's tensor subclasses and its dispatch modes."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def is_capturing() -> bool:
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def is_readable(tensor: Any) -> bool:
    """Whether it is a plain tensor whose elements lie side by side, in memory that we can read."""
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not (tensor.is_cpu or tensor.is_cuda):
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_complex():
        return False
    if not torch._C._has_storage(tensor) or tensor.is_neg() or not tensor.numel():
        return False
    is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    # FSDP and its like free a tensor's storage and keep the tensor.
    return bool(is_dense and tensor.untyped_storage().nbytes() >= tensor.numel() * tensor.element_size())


def tensors_within(value: Any, depth: int = 0) -> "list[Any]":
    """The first tensors in nested containers. It runs none of the script's code."""
    kind = type(value)
    if issubclass(kind, sys.modules["torch"].Tensor):
        return [value]
    if issubclass(kind, sys.modules["collections"].UserDict):  # as a tokenizer returns
        value, kind = vars(value)["data"], dict
    base = next((each for each in (dict, list, tuple) if issubclass(kind, each)), None)
    found: list[Any] = []
    if base and depth < _MAX_DEPTH:
        items = dict.values(value) if base is dict else base.__iter__(value)
        for _, item in zip(range(4 * _MAX_TENSORS), items):  # noqa: B905
            found += tensors_within(item, depth + 1)
    return found[:_MAX_TENSORS]


def take(tensors: "Sequence[Any]", receive: "Callable[[Results], None]") -> None:
    """Calls `receive` when the results are there, and after that of any earlier call. Use it `unseen`."""
    torch = sys.modules["torch"]
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    shape = (len(tensors), _SLOT_BYTES)
    slots = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=bool(gpus)).zero_()
    windows = [_fill(torch, slot, tensor) for slot, tensor in zip(slots, tensors)]  # noqa: B905

    def finish() -> None:
        digests = (checksum(bytes(slot)) for slot in slots.tolist())
        receive(list(zip(digests, windows)))  # noqa: B905

    unfinished.append(([torch.cuda.current_stream(gpu).record_event() for gpu in gpus], finish))
    finish_those_ready()


def digest_now(tensors: "Sequence[Any]") -> str:
    """One checksum for tensors that are on the CPU. Use it `unseen`."""
    torch = sys.modules["torch"]
    slots = torch.zeros((len(tensors), _SLOT_BYTES), dtype=torch.uint8, device="cpu")
    for slot, tensor in zip(slots, tensors):  # noqa: B905
        _fill(torch, slot, tensor)
    return checksum(bytes(slots.flatten().tolist()))


def finish_those_ready() -> None:
    while unfinished and not is_capturing() and all(event.query() for event in unfinished[0][0]):
        with unseen():
            unfinished.popleft()[1]()


def _fill(torch: Any, slot: Any, tensor: Any) -> Any:
    """Puts the sum of a tensor's bits into a slot, and the window after it. Returns the window."""
    count, width = tensor.numel(), tensor.element_size()
    flat = tensor.detach().as_strided((count,), (1,))
    bits = flat.view(getattr(torch, _INTEGERS[width]))
    total = bits.new_zeros(1)
    # In the tensor's own width the sum needs no copy, and wraps around the same way in any order.
    torch.sum(bits[: _MAX_BYTES // width], 0, keepdim=True, dtype=bits.dtype, out=total)
    slot[:width].view(bits.dtype).copy_(total, non_blocking=True)
    middle = flat[max(0, count - WINDOW) // 2 :][:WINDOW]
    return slot[8 : 8 + width * len(middle)].view(flat.dtype).copy_(middle, non_blocking=True)
