"""Hollow storages, which have an address but no memory, and what is known of every storage.

All tensors are ordinary CPU tensors, so views, DDP's reducer and pickling work as they always do.
"""

import ctypes
import itertools
import mmap
from typing import Any

import torch

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.torch.meter import Block, meter

_NO_RESERVE = 0x4000
_ALIGNMENT, _DISTINCT_ADDRESSES = 64, 1 << 26
_CPU = torch.device("cpu")
_storage_of = torch._C.TensorBase.untyped_storage
_real_size = torch._C.StorageBase.nbytes
_real_resize = torch._C.StorageBase.resize_


class Facts:
    """Kept on a storage, and so it dies with it. An `imaginary` one holds values that nobody computed."""

    __slots__ = ("block", "hollow", "imaginary", "on_device", "size")

    def __init__(self, size: int, hollow: bool = False) -> None:
        self.size, self.hollow, self.imaginary = size, hollow, hollow
        self.on_device = False
        self.block: Block | None = None

    def __del__(self) -> None:
        if self.block:
            meter.release(self.block)

    def place_on_device(self) -> None:
        if not self.on_device:
            self.on_device = True
            self.block = meter.allocate(self.size) if self.size else None

    def resize(self, size: int) -> None:
        if size != self.size:
            if self.block:
                meter.release(self.block)
            self.size, self.block = size, meter.allocate(size) if size and self.on_device else None


class _Void:
    """One stretch of addresses behind all hollow storages. It reads as zeros, and nothing writes to it."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []
        self._address = self._size = 0
        self._count = itertools.count()

    def address_for(self, size: int) -> int:
        """Each gets its own, since libraries find tied weights by address."""
        if (needed := size + _ALIGNMENT * _DISTINCT_ADDRESSES) > self._size:
            self._size = 2 * needed
            self._mappings.append(
                mmap.mmap(-1, self._size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
            )
            self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._mappings[-1]))
        return self._address + _ALIGNMENT * (next(self._count) % _DISTINCT_ADDRESSES)


_void = _Void()
# Whether a tensor counts as the device's wherever it lies: in a script that never asks for one.
all_on_device = journal.role.kind == "cpu"


def hollow_storage(size: int) -> Any:
    storage = torch._C._construct_storage_from_data_pointer(_void.address_for(size), _CPU, size)
    storage._facts = Facts(size, hollow=True)
    return storage


def facts_of(tensor: Any) -> Facts:
    """Of a plain, dense tensor."""
    storage = _storage_of(tensor)
    try:
        facts: Facts = storage._facts
    except AttributeError:
        facts = storage._facts = Facts(_real_size(storage))
    return facts


def tensors_in(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def local(tensor: Any) -> Any:
    """The plain tensor within a DTensor or another wrapper."""
    while type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        if not names:
            break
        tensor = getattr(tensor, names[0])
    return tensor


def facts_within(tensor: Any) -> Facts:
    """Of any tensor. One that has no storage of its own gets facts that say nothing."""
    tensor = local(tensor)
    return facts_of(tensor) if tensor.layout is torch.strided else Facts(0)


def adapt() -> None:
    """FSDP frees a gathered weight by resizing its storage to nothing."""

    def resize_(storage: Any, size: int) -> Any:
        facts = getattr(storage, "_facts", None)
        if not (facts and facts.hollow):
            _real_resize(storage, size)
        if facts:
            facts.resize(size)
        return storage

    def nbytes(storage: Any) -> int:
        facts = getattr(storage, "_facts", None)
        return int(facts.size if facts and facts.hollow else _real_size(storage))

    torch.UntypedStorage.resize_ = resize_
    torch.UntypedStorage.nbytes = torch.UntypedStorage.size = nbytes
