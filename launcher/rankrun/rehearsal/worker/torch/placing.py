"""Makes tensors answer as if they were on a GPU, and moves them there and back."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.torch import dispatch
from rankrun.rehearsal.worker.torch.storages import facts_within

_Device = torch.device
_CPU = _Device("cpu")
_real_device = torch._C.TensorBase.device.__get__
_FACTORIES = (
    "arange as_tensor empty empty_like empty_strided eye full full_like linspace ones ones_like rand "
    "rand_like randint randn randn_like randperm tensor zeros zeros_like"
).split()


def own_device() -> Any:
    return _Device("cuda", journal.role.local_rank)


def is_on_device(tensor: Any) -> bool:
    return facts_within(tensor).on_device


def adapt() -> None:
    _lend_cuda_a_guard()
    tensor, device = torch.Tensor, own_device()
    tensor.device = property(lambda self: device if is_on_device(self) else _real_device(self))
    tensor.is_cuda = property(is_on_device)
    tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    tensor.get_device = lambda self: device.index if is_on_device(self) else -1
    tensor.to = _moving(tensor.to)
    tensor.cuda = lambda self, device=None, *args, **kwargs: self.to("cuda" if device is None else device)
    tensor.cpu = lambda self, *args, **kwargs: self.to(_CPU)
    tensor.type_as = lambda self, other: self.to(other)
    tensor.pin_memory = lambda self, *args, **kwargs: self
    tensor.record_stream = lambda self, stream: None
    make_wrapper = tensor._make_wrapper_subclass
    tensor._make_wrapper_subclass = staticmethod(
        lambda *args, **kwargs: make_wrapper(*args, **kwargs | _real_place(kwargs))
    )
    parse = torch._C._nn._parse_to
    torch._C._nn._parse_to = lambda *args, **kwargs: parse(*_spelled_out(args), **_keywords(kwargs))
    from torch.utils._device import _device_constructors

    _device_constructors()  # `with torch.device(...)` must know the factories as they are
    for name in _FACTORIES:
        setattr(torch, name, _taking_an_index(getattr(torch, name)))
    torch.device = _DeviceByIndex


def _lend_cuda_a_guard() -> None:
    """torch asks a device's guard for its index before any operator is called. The CPU's does nothing."""
    library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    cpu, cuda = range(2)
    guards[cuda] = guards[cpu]


class _LikeDevice(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Device)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _Device(*_spelled_out(args), **_keywords(kwargs))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _Device

    def __hash__(cls) -> int:
        return hash(_Device)


class _DeviceByIndex(metaclass=_LikeDevice):
    """A build without CUDA takes no bare index for a device."""

    __module__, __qualname__ = "torch", "device"


def _spelled_out(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (_Device("cuda", args[0]), *args[1:]) if args and type(args[0]) is int else args


def _keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    device = kwargs.get("device")
    return {**kwargs, "device": _Device("cuda", device)} if type(device) is int else kwargs


def _notice_other_devices(device: Any) -> None:
    if device.type == "cuda" and device.index not in (None, journal.role.local_rank):
        journal.spread("a rank uses other GPUs than that of its local rank, and all are counted as one")


def _real_place(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"device": _CPU} if kwargs.get("device") and _Device(kwargs["device"]).type == "cuda" else {}


def _taking_an_index(factory: Any) -> Any:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        if asked := _keywords(kwargs).get("device"):
            _notice_other_devices(_Device(asked))
        if not asked or _Device(asked).type != "cpu":
            return factory(*args, **_keywords(kwargs))
        with _for_the_host():
            return factory(*args, **kwargs)

    return make


@contextlib.contextmanager
def _for_the_host() -> Iterator[None]:
    dispatch.leaving.for_the_host = True
    try:
        yield
    finally:
        dispatch.leaving.for_the_host = False


def _moving(to: Any) -> Any:
    def moved(tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None:
            _notice_other_devices(device)
        options = {"dtype": dtype or tensor.dtype, **({"memory_format": layout} if layout else {})}
        if device is None or device.type == tensor.device.type:
            return to(tensor, **options, copy=copy)
        if device.type != "cpu" or tensor.is_meta:
            return to(tensor, own_device() if device.type == "cuda" else device, **options)
        with _for_the_host():
            return to(tensor, **options, copy=True)

    return moved
