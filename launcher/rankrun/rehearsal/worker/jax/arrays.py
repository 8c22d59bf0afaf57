"""The class that takes the place of JAX's arrays. It has their shapes and shardings, and no buffers."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from rankrun.rehearsal.worker import imaginary, journal
from rankrun.rehearsal.worker.jax.holdings import Holding, remember
from rankrun.rehearsal.worker.jax.internals import RealArray, core, dtypes, jax

MOST_KNOWN_ELEMENTS = 1 << 18
_thread = threading.local()


class Contents(NamedTuple):
    """`value` has the whole array's shape, and only a small array has one.

    It is a stand-in if `is_imaginary`. If `is_partial`, only this process's shards of it are right.
    """

    value: Any = None
    is_imaginary: bool = True
    is_partial: bool = False


UNKNOWN = Contents()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For reads whose values do not reach the script."""
    _thread.is_quiet = True
    try:
        yield
    finally:
        _thread.is_quiet = False


def is_small(shape: Sequence[int]) -> bool:
    return math.prod(shape) <= MOST_KNOWN_ELEMENTS


def stand_in(shape: Sequence[int], dtype: Any) -> Any:
    """Ones, which are safe to divide by and to index with, or False. It takes no memory."""
    return numpy.broadcast_to(numpy.array(dtype != numpy.bool_, dtype), shape)


def contents_of(thing: Any) -> Contents:
    """Of an array of ours, of numpy's, or of a number."""
    if isinstance(thing, Array):
        thing._check_if_deleted()
        return thing.contents
    if not is_small(numpy.shape(thing)):
        return UNKNOWN
    return Contents(numpy.array(thing), isinstance(thing, imaginary.ImaginaryFloat))


def assembled(aval: Any, sharding: Any, shards: Sequence[Any], devices: Sequence[Any]) -> Contents:
    """Other processes' shards are filled with this one's."""
    if not (shards and is_small(aval.shape)):
        return UNKNOWN
    parts = [contents_of(shard) for shard in shards]
    if any(part.value is None for part in parts):
        return UNKNOWN
    own = {device: part.value for device, part in zip(devices, parts, strict=True)}
    places = sharding.devices_indices_map(aval.shape)
    whole = numpy.empty(aval.shape, aval.dtype)
    for device in sorted(places, key=own.__contains__):
        whole[places[device]] = own.get(device, parts[0].value)
    is_whole = sharding.is_fully_addressable or sharding.is_fully_replicated
    return Contents(whole, any(part.is_imaginary for part in parts), not is_whole)


class Array(jax.Array):  # type: ignore[misc]
    """What is not defined here is borrowed from JAX's own class."""

    holding: Holding | None
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, aval: Any, sharding: Any, arrays: Sequence["Array"], committed: bool, _skip_checks: bool = False
    ) -> None:
        """JAX's own signature, which joins arrays on single devices."""
        if not _skip_checks:
            arrays = self._check_and_rearrange(arrays, sharding, aval)
        devices = [next(iter(each.sharding.device_set)) for each in arrays]
        self._become(aval, sharding, committed, assembled(aval, sharding, arrays, devices))
        if len({each.holding for each in arrays}) == 1 and arrays[0].holding:  # the shards of one array
            self.holding = arrays[0].holding
            return
        self.holding = Holding(self)
        for each in arrays:
            each.holding = None

    @classmethod
    def made(
        cls, aval: Any, sharding: Any, committed: bool, contents: Contents, line: str | None = None
    ) -> "Array":
        made = cls.__new__(cls)
        made._become(aval, sharding, committed, contents)
        made.holding = Holding(made, line)
        return made

    def view(self, aval: Any, sharding: Any, committed: bool, contents: Contents) -> "Array":
        """Another array on the same memory."""
        view = Array.__new__(Array)
        view._become(aval, sharding, committed, contents)
        view.holding = self.holding
        return view

    def _become(self, aval: Any, sharding: Any, committed: bool, contents: Contents) -> None:
        self.aval, self._sharding, self._committed, self.contents = aval, sharding, committed, contents
        self._is_deleted = False
        self.holding = None
        remember(self)

    @property
    def value(self) -> Any:
        self._check_if_deleted()
        return stand_in(self.shape, self.dtype) if self.contents.value is None else self.contents.value

    @property
    def _value(self) -> Any:
        sharding = self.sharding
        if not (
            sharding.is_fully_addressable
            or jax._src.array._process_has_full_value_in_mcjax(sharding, self.shape)
        ):
            raise RuntimeError(
                "Fetching value for `jax.Array` that spans non-addressable (non process local) devices "
                "is not possible."
            )
        value = self.value.view()
        value.flags.writeable = False
        return value

    def _read(self, value: Any) -> Any:
        return imaginary.imagined(value) if self.contents.is_imaginary else value

    def _escape(self) -> None:
        if self.contents.is_imaginary and not getattr(_thread, "is_quiet", False):
            journal.read_imaginary()

    def __bool__(self) -> bool:
        return bool(self._read(RealArray.__bool__(self)))

    def __float__(self) -> float:
        self._escape()  # float() drops a subclass
        return float(RealArray.__float__(self))

    def __int__(self) -> int:
        return int(self._read(RealArray.__int__(self)))

    def __index__(self) -> int:
        return int(self._read(RealArray.__index__(self)))

    def __array__(self, dtype: Any = None, context: Any = None, copy: bool | None = None) -> Any:
        self._escape()
        if is_small(self.shape):
            return numpy.array(self._value, dtype, copy=copy)
        if copy:  # it may be written to, and zeros take no memory until then
            return numpy.zeros(self._value.shape, dtype or self.dtype)
        return stand_in(self._value.shape, dtype or self.dtype)

    def item(self, *index: int) -> Any:
        return self._read(self._value.item(*index))

    def tolist(self) -> Any:
        return self._read(self._value.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        if is_small(self.shape):
            return jax.device_put, (self._value,)
        return jax.numpy.ones, (self.shape, self.dtype)

    @property
    def _arrays(self) -> list["Array"]:
        places = self.sharding.devices_indices_map(self.shape)
        return [
            self._shard(device, places[device]) for device in self.sharding._addressable_device_assignment
        ]

    def _shard(self, device: Any, place: Any) -> "Array":
        aval = core.ShapedArray(self.sharding.shard_shape(self.shape), self.dtype, self.aval.weak_type)
        sharding = jax.sharding.SingleDeviceSharding(device, memory_kind=self.sharding.memory_kind)
        value, is_imaginary, _ = self.contents
        value = None if value is None else numpy.asarray(value[place])
        return self.view(aval, sharding, self._committed, Contents(value, is_imaginary))

    def _fully_replicated_shard(self) -> "Array":
        return self._shard(self.sharding._addressable_device_assignment[0], ...)

    def _rewrap_with_aval_and_sharding(self, aval: Any, sharding: Any) -> "Array":
        shards = [shard._reshaped(sharding.shard_shape(aval.shape)) for shard in self._arrays]
        return Array(aval, sharding, shards, committed=True, _skip_checks=True)

    def _reshaped(self, shape: tuple[int, ...]) -> "Array":
        value = None if self.contents.value is None else self.contents.value.reshape(shape)
        aval = core.ShapedArray(shape, self.dtype)
        return self.view(aval, self.sharding, self._committed, self.contents._replace(value=value))

    def _replace_with(self, other: "Array") -> None:
        self.__dict__ = dict(other.__dict__)

    @property
    def format(self) -> Any:
        return jax._src.layout.Format(None, self.sharding)

    def clone(self) -> "Array":
        return self.view(self.aval, self.sharding, self._committed, self.contents)

    def delete(self) -> None:
        self.__dict__.pop("addressable_shards", None)
        self._is_deleted, self.holding = True, None

    def is_deleted(self) -> bool:
        return self._is_deleted

    def is_ready(self) -> bool:
        return True

    def block_until_ready(self) -> "Array":
        self._check_if_deleted()
        return self

    def copy_to_host_async(self) -> None:
        self._check_if_deleted()

    def platform(self) -> str:
        return str(next(iter(self.sharding.device_set)).platform)

    def on_device_size_in_bytes(self) -> int:
        shard = math.prod(self.sharding.shard_shape(self.shape)) * dtypes.itemsize_bits(self.dtype) // 8
        return int(shard * self.sharding.num_devices)


def _is_written_in_python(member: Any) -> bool:
    code = member.fget if isinstance(member, property) else member
    return type(code).__name__ in ("function", "staticmethod", "PjitFunction", "int")


for _name, _member in vars(RealArray).items():
    if _name not in vars(Array) and _is_written_in_python(_member):
        setattr(Array, _name, _member)
