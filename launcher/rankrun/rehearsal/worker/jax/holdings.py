"""Counts the bytes that live arrays would hold on this process's devices."""

import math
import weakref
from collections import Counter
from typing import Any

from rankrun.rehearsal.worker import journal

# By device, then by the line that made the arrays.
_held: dict[Any, Counter[str]] = {}
_arrays: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Holding:
    """One array's memory, for as long as the array or a view of it refers to this."""

    __slots__ = ("_counters", "line", "size")

    def __init__(self, array: Any, line: str | None = None) -> None:
        self._counters: list[Counter[str]] = []  # for __del__, should the rest raise
        sharding = array.sharding
        self.line = present_line() if line is None else line
        self.size = shard_bytes(array.aval, sharding)
        self._counters = [_held.setdefault(each, Counter()) for each in sharding.addressable_devices]
        for counter in self._counters:
            counter[self.line] += self.size

    def __del__(self) -> None:
        while self._counters:
            self._counters.pop()[self.line] -= self.size


def remember(array: Any) -> None:
    _arrays[id(array)] = array


def present_line() -> str:
    return next(iter(journal.site()), "")


def shard_bytes(aval: Any, sharding: Any) -> int:
    if "host" in (sharding.memory_kind or ""):
        return 0
    return int(math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize)


def on(device: Any) -> Counter[str]:
    return +Counter(dict(_held.get(device, ())))


def live_arrays() -> list[Any]:
    """One for each holding: the oldest."""
    newest_first = reversed(list(_arrays.values()))
    return list({id(array.holding): array for array in newest_first if array.holding}.values())
