"""The carrier's own standard streams, kept from Ray, which prints to them from Python and from C++."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator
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
    """Keeps all that came, which is a job and a few orders, so that each launcher reads at its own pace."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self._pieces: list[bytes] = []
        self._more = asyncio.Event()
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._read, args=(_take(0), loop), daemon=True).start()

    async def pieces(self) -> AsyncIterator[bytes]:
        """From the start. The last is empty."""
        taken = 0
        while True:
            while taken == len(self._pieces):
                await self._more.wait()
            piece, taken = self._pieces[taken], taken + 1
            yield piece
            if not piece:
                return

    def _read(self, descriptor: int, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(OSError):
            while piece := os.read(descriptor, _READ_BYTES):
                loop.call_soon_threadsafe(self._add, piece)
        loop.call_soon_threadsafe(self._add, b"")

    def _add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._more.set()
        self._more.clear()
        if not piece:
            self.ended.set()


def _take(descriptor: int) -> int:
    own = os.dup(descriptor)
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), descriptor)
    return own
