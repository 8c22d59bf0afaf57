"""Counts the bytes that are alive on the device, and remembers what was there at each phase's peak."""

import sys
from collections import Counter
from dataclasses import dataclass
from types import FrameType

from rankrun.inrank.call_sites import MACHINERY, kind_of
from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.torch.allocator import Allocator, Extent

_TRACED_BYTES = 16 << 10
_HOLDERS = 5


@dataclass(eq=False, slots=True)
class Block:
    """`term` is set once it is known what the block is for, which may be after it has been freed."""

    size: int
    line: str
    term: str
    extent: Extent | None = None


class Meter:
    def __init__(self) -> None:
        self.held = self.most = self.stream = 0
        self.phase = "load"
        self.allocator = Allocator()
        self._live: set[Block] = set()
        self._released: list[Block] = []
        self._peaks: dict[str, tuple[int, list[Block]]] = {}
        self._unreported: set[str] = set()
        self._is_rising = False

    def allocate(self, size: int) -> Block:
        self._settle()
        block = Block(size, *(_whose() if size >= _TRACED_BYTES else ("", "activations")))
        block.term = "weights" if self.phase == "load" else block.term
        block.extent = self.allocator.take(size, self.stream)
        self._live.add(block)
        self.held += size
        self.most, self._is_rising = max(self.most, self.held), True
        return block

    def release(self, block: Block) -> None:
        """The collector may call this at any moment, so the books are done later."""
        self._released.append(block)

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self._note_peak()
            self._settle()
            self.phase, self._is_rising = phase, True

    def report(self, again: bool = False) -> None:
        """The peaks that have risen; or all of them, when more is known of what they hold."""
        self._note_peak()
        for phase in [name for name in self._peaks if again or name in self._unreported]:
            terms, holders = Counter[str](), Counter[str]()
            for block in self._peaks[phase][1]:
                terms[block.term] += block.size
                holders[block.line] += block.size
            del holders[""]
            journal.peak(phase, terms, dict(holders.most_common(_HOLDERS)), "tensors")
        self._unreported.clear()
        journal.write("reserved", size=self.allocator.reserved)

    def _settle(self) -> None:
        if self._released:
            self._note_peak()
        while self._released:
            block = self._released.pop()
            self._live.remove(block)
            self.held -= block.size
            if block.extent:
                self.allocator.give_back(block.extent)

    def _note_peak(self) -> None:
        if self._is_rising and self.held > self._peaks.get(self.phase, (0,))[0]:
            self._peaks[self.phase] = self.held, list(self._live)
            self._unreported.add(self.phase)
        self._is_rising = False


def _whose() -> tuple[str, str]:
    """The innermost line that is not torch's own, and a first guess at what the memory is for."""
    frame: FrameType | None = sys._getframe(3)
    term = "activations"
    while frame and kind_of(file := frame.f_code.co_filename) == MACHINERY:
        if (
            "/distributed/fsdp/" in file
            or "/torch/optim/" in file
            or file.endswith("parallel/distributed.py")
        ):
            term = term if frame.f_code.co_name in ("forward", "_run_ddp_forward") else "buffers"
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "", term


meter = Meter()
