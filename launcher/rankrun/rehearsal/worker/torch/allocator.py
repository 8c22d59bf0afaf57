"""What PyTorch's CUDA allocator would reserve for a sequence of requests, with memory to spare."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

MIB = 1 << 20
_ROUNDING = 512
_SMALL, _MIDDLING = 1 * MIB, 10 * MIB
_SMALL_SEGMENT, _MIDDLING_SEGMENT, _LARGE_ROUNDING = 2 * MIB, 20 * MIB, 2 * MIB

Pool = tuple[int, bool]  # a stream, and whether it is for small requests


@dataclass(eq=False, slots=True)
class Extent:
    pool: Pool
    address: int
    size: int
    is_free: bool = False
    before: "Extent | None" = None
    after: "Extent | None" = None


class Allocator:
    """Best fit within a pool. A segment can be split and joined again, but never joined with another."""

    def __init__(self) -> None:
        self.reserved = 0
        self._free: dict[Pool, list[tuple[int, int, Extent]]] = defaultdict(list)

    def take(self, size: int, stream: int) -> Extent:
        size = _rounded(size, _ROUNDING)
        free = self._free[pool := (stream, size <= _SMALL)]
        if (index := bisect_left(free, (size,))) < len(free):
            extent = free.pop(index)[2]
        else:
            whole = _segment_for(size)
            extent = Extent(pool, self.reserved, whole)
            self.reserved += whole
        if extent.size - size > (0 if size <= _SMALL else _SMALL):
            rest = Extent(pool, extent.address + size, extent.size - size, True, extent, extent.after)
            if extent.after:
                extent.after.before = rest
            extent.size, extent.after = size, rest
            insort(free, (rest.size, rest.address, rest))
        extent.is_free = False
        return extent

    def give_back(self, extent: Extent) -> None:
        if extent.before and extent.before.is_free:
            self._unlist(extent.before)
            extent = _joined(extent.before, extent)
        if extent.after and extent.after.is_free:
            self._unlist(extent.after)
            extent = _joined(extent, extent.after)
        extent.is_free = True
        insort(self._free[extent.pool], (extent.size, extent.address, extent))

    def _unlist(self, extent: Extent) -> None:
        free = self._free[extent.pool]
        del free[bisect_left(free, (extent.size, extent.address))]


def _segment_for(size: int) -> int:
    if size <= _SMALL:
        return _SMALL_SEGMENT
    return _MIDDLING_SEGMENT if size < _MIDDLING else _rounded(size, _LARGE_ROUNDING)


def _joined(first: Extent, second: Extent) -> Extent:
    first.size, first.after = first.size + second.size, second.after
    if second.after:
        second.after.before = first
    return first


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
