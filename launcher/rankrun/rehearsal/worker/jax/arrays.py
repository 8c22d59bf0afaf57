"""The class that replaces JAX's arrays. It has their shapes and shardings, but no device buffers."""

import contextlib
import math
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.jax.internals import KeyArray, RealArray, core, dtypes, jax, shardings

# --- The bytes that live arrays would hold on this process's devices ---


# Bytes by device, and then by the line that created the arrays.
_allocated: dict[Any, Counter[str]] = {}
_live_arrays: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Allocation:
    """One array's device memory. It is counted for as long as the array or a view of it refers to this."""

    __slots__ = ("_counters", "line", "size")

    def __init__(self, array: Any, line: str | None = None) -> None:
        self._counters: list[Counter[str]] = []  # __del__ needs this even if the rest raises
        sharding = array.sharding
        self.line = current_line() if line is None else line
        self.size = shard_bytes(array.aval, sharding)
        self._counters = [_allocated.setdefault(each, Counter()) for each in sharding.addressable_devices]
        for counter in self._counters:
            counter[self.line] += self.size

    def __del__(self) -> None:
        while self._counters:
            self._counters.pop()[self.line] -= self.size


def _register(array: Any) -> None:
    _live_arrays[id(array)] = array


def current_line() -> str:
    return next(iter(recorder.site()), "")


def shard_bytes(aval: Any, sharding: Any) -> int:
    if "host" in (sharding.memory_kind or ""):
        return 0
    return int(math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize)


def bytes_on(device: Any) -> Counter[str]:
    """The bytes in use on a device, by the line that allocated them."""
    return +Counter(dict(_allocated.get(device, ())))


def live_arrays() -> list[Any]:
    """The oldest array of each allocation."""
    newest_first = reversed(list(_live_arrays.values()))
    return list({id(array.allocation): array for array in newest_first if array.allocation}.values())


# --- Arrays ---


MAX_KNOWN_ELEMENTS = 1 << 18
_thread = threading.local()


class Contents(NamedTuple):
    """What is known about an array's values. Only a small array has a `value`, with the global shape.

    If `is_simulated`, the value is made up. If `is_partial`, only this process's shards of it are right.
    """

    value: Any = None
    is_simulated: bool = True
    is_partial: bool = False


UNKNOWN = Contents()


@contextlib.contextmanager
def unrecorded_reads() -> Iterator[None]:
    """Stops recording reads of simulated values. It is for reads whose results do not reach the script."""
    _thread.is_unrecorded = True
    try:
        yield
    finally:
        _thread.is_unrecorded = False


def is_small(shape: Sequence[int]) -> bool:
    return math.prod(shape) <= MAX_KNOWN_ELEMENTS


def placeholder(shape: Sequence[int], dtype: Any) -> Any:
    """An array of ones, which are safe to divide by and to index with, or of False. It takes no memory."""
    return numpy.broadcast_to(numpy.array(dtype != numpy.bool_, dtype), shape)


def contents_of(item: Any) -> Contents:
    """The contents of one of our arrays, a NumPy array or a number."""
    if isinstance(item, Array):
        item._check_if_deleted()
        return item.contents
    if not is_small(numpy.shape(item)):
        return UNKNOWN
    return Contents(numpy.array(item), isinstance(item, recorder.SimulatedFloat))


def assemble(aval: Any, sharding: Any, shards: Sequence[Any], devices: Sequence[Any]) -> Contents:
    """Joins this process's shards into a global value. The other processes' shards are filled with copies."""
    if not (shards and is_small(aval.shape)):
        return UNKNOWN
    parts = [contents_of(shard) for shard in shards]
    if any(part.value is None for part in parts):
        return UNKNOWN
    own = {device: part.value for device, part in zip(devices, parts, strict=True)}
    indices = sharding.devices_indices_map(aval.shape)
    whole = numpy.empty(aval.shape, aval.dtype)
    for device in sorted(indices, key=own.__contains__):
        whole[indices[device]] = own.get(device, parts[0].value)
    is_whole = sharding.is_fully_addressable or sharding.is_fully_replicated
    return Contents(whole, any(part.is_simulated for part in parts), not is_whole)


class Array(jax.Array):  # type: ignore[misc]
    """Replaces `ArrayImpl`. Members that are not defined here are copied from that class, below."""

    allocation: Allocation | None
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, aval: Any, sharding: Any, arrays: Sequence["Array"], committed: bool, _skip_checks: bool = False
    ) -> None:
        """Joins single-device arrays into one. The signature is that of JAX's own class."""
        if not _skip_checks:
            arrays = self._check_and_rearrange(arrays, sharding, aval)
        devices = [next(iter(each.sharding.device_set)) for each in arrays]
        self._set_fields(aval, sharding, committed, assemble(aval, sharding, arrays, devices))
        if len({each.allocation for each in arrays}) == 1 and arrays[0].allocation:  # the shards of one array
            self.allocation = arrays[0].allocation
            return
        self.allocation = Allocation(self)
        for each in arrays:
            each.allocation = None

    @classmethod
    def create(
        cls, aval: Any, sharding: Any, committed: bool, contents: Contents, line: str | None = None
    ) -> "Array":
        array = cls.__new__(cls)
        array._set_fields(aval, sharding, committed, contents)
        array.allocation = Allocation(array, line)
        return array

    def view(self, aval: Any, sharding: Any, committed: bool, contents: Contents) -> "Array":
        """Another array that shares this one's allocation."""
        view = Array.__new__(Array)
        view._set_fields(aval, sharding, committed, contents)
        view.allocation = self.allocation
        return view

    def _set_fields(self, aval: Any, sharding: Any, committed: bool, contents: Contents) -> None:
        self.aval, self._sharding, self._committed, self.contents = aval, sharding, committed, contents
        self._is_deleted = False
        self.allocation = None
        _register(self)

    @property
    def value(self) -> Any:
        self._check_if_deleted()
        return placeholder(self.shape, self.dtype) if self.contents.value is None else self.contents.value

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

    def _tracked(self, value: Any) -> Any:
        return recorder.track_simulated(value) if self.contents.is_simulated else value

    def _record_untracked_read(self) -> None:
        if self.contents.is_simulated and not getattr(_thread, "is_unrecorded", False):
            recorder.read_simulated()

    def __bool__(self) -> bool:
        return bool(self._tracked(RealArray.__bool__(self)))

    def __float__(self) -> float:
        self._record_untracked_read()  # float() would discard the SimulatedFloat subclass
        return float(RealArray.__float__(self))

    def __int__(self) -> int:
        return int(self._tracked(RealArray.__int__(self)))

    def __index__(self) -> int:
        return int(self._tracked(RealArray.__index__(self)))

    def __array__(self, dtype: Any = None, context: Any = None, copy: bool | None = None) -> Any:
        self._record_untracked_read()
        if is_small(self.shape):
            return numpy.array(self._value, dtype, copy=copy)
        if copy:  # the copy may be written to, and zeros take no memory until then
            return numpy.zeros(self._value.shape, dtype or self.dtype)
        return placeholder(self._value.shape, dtype or self.dtype)

    def item(self, *index: int) -> Any:
        return self._tracked(self._value.item(*index))

    def tolist(self) -> Any:
        return self._tracked(self._value.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        if is_small(self.shape):
            return jax.device_put, (self._value,)
        return jax.numpy.ones, (self.shape, self.dtype)

    @property
    def _arrays(self) -> list["Array"]:
        indices = self.sharding.devices_indices_map(self.shape)
        return [
            self._shard(device, indices[device]) for device in self.sharding._addressable_device_assignment
        ]

    def _shard(self, device: Any, index: Any) -> "Array":
        aval = core.ShapedArray(self.sharding.shard_shape(self.shape), self.dtype, self.aval.weak_type)
        sharding = jax.sharding.SingleDeviceSharding(device, memory_kind=self.sharding.memory_kind)
        value, is_simulated, _ = self.contents
        value = None if value is None else numpy.asarray(value[index])
        return self.view(aval, sharding, self._committed, Contents(value, is_simulated))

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
        self._is_deleted, self.allocation = True, None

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


# --- A program's inputs and outputs as devices hold them ---


ShardedAval = tuple[Any, Any]  # an abstract value and its sharding


def to_physical(aval: Any, sharding: Any) -> ShardedAval:
    """The type and sharding of the underlying buffer. A PRNG key, for example, is an array of integers."""
    if dtypes.issubdtype(aval.dtype, dtypes.extended):
        return core.physical_aval(aval), shardings.physical_sharding(aval, sharding)
    if aval.dtype == dtypes.float0:
        return aval.update(dtype=numpy.dtype(bool)), sharding
    return aval, sharding


def unwrap(argument: Any) -> Any:
    """The array inside a ref or a PRNG key."""
    argument = argument._refs._buf if isinstance(argument, core.Ref) else argument
    return getattr(argument, "_base_array", argument)


def to_logical(array: Array, aval: Any) -> Any:
    """The inverse of `to_physical`, for a program's output."""
    if dtypes.issubdtype(aval.dtype, dtypes.prng_key):
        return KeyArray(aval.dtype._impl, array)
    return numpy.zeros(aval.shape, dtypes.float0) if aval.dtype == dtypes.float0 else array
