"""The carrier's own standard streams, kept from Ray, which prints to them from Python and from C++."""

import asyncio
import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

_READ_BYTES = 1 << 16


class Output:
    def __init__(self, descriptor: int) -> None:
        self._file = os.fdopen(_take(descriptor), "wb")
        # One thread, so that writes stay whole and a slow reader does not hold up the input.
        self._writer = ThreadPoolExecutor(1)
        self.waiting = 0

    async def write(self, data: bytes) -> None:
        self.waiting += 1
        try:
            await asyncio.wrap_future(self._writer.submit(self._write, data))
        finally:
            self.waiting -= 1

    def say(self, text: str) -> None:
        """From any thread."""
        self._writer.submit(self._write, f"rankrun: {text}\n".encode()).result()

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # the driver is gone, so the input ends as well
            self._file.write(data)
            self._file.flush()


class Input:
    """Has a backlog for each launcher, so that one that is cut off holds up no other."""

    def __init__(self, launchers: int) -> None:
        self.ended = asyncio.Event()
        self._backlogs = {node: bytearray() for node in range(launchers)}
        self._more = asyncio.Event()
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._read, args=(_take(0), loop), daemon=True).start()

    async def read(self, node: int) -> bytes:
        """Empty at the end."""
        backlog = self._backlogs[node]
        while not backlog and not self.ended.is_set():
            await self._more.wait()
        data = bytes(backlog)
        backlog.clear()
        return data

    def forget(self, node: int) -> None:
        del self._backlogs[node]

    def _read(self, descriptor: int, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(OSError):
            while piece := os.read(descriptor, _READ_BYTES):
                loop.call_soon_threadsafe(self._add, piece)
        loop.call_soon_threadsafe(self._add, b"")

    def _add(self, piece: bytes) -> None:
        for backlog in self._backlogs.values():
            backlog += piece
        self._more.set()
        self._more.clear()
        if not piece:
            self.ended.set()


def _take(descriptor: int) -> int:
    own = os.dup(descriptor)
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), descriptor)
    return own
