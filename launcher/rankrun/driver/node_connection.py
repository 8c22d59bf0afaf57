"""A remote launcher's end of its carrier. It takes over the standard streams, and is its lifeline."""

import json
import os
import queue
import select
import threading
from typing import Any

from rankrun.core import sockets
from rankrun.core.report import EXIT_HOST_LOST
from rankrun.driver.protocol import BEAT_SECONDS
from rankrun.platforms import framing

_PART_SECONDS = 0.1


class Uplink:
    def __init__(self, node: int) -> None:
        self.status_view_wanted = threading.Event()
        self._node = node
        self._input, self._output = os.dup(0), os.dup(1)
        self._writing = threading.Lock()
        self._orders: queue.Queue[dict[str, Any]] = queue.Queue()
        self._nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(self._nowhere, 0)
        self._pumps = [self._capture(1, framing.STDOUT), self._capture(2, framing.STDERR)]
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, kind: str, **fields: Any) -> None:
        self._write(framing.message_frames(self._node, kind, **fields))

    def next_order(self) -> dict[str, Any]:
        return self._orders.get()

    def drain(self) -> None:
        """Returns when all that has been printed is on its way."""
        for descriptor in (1, 2):
            os.dup2(self._nowhere, descriptor)
        for pump in self._pumps:
            pump.join()

    def _capture(self, descriptor: int, stream: str) -> threading.Thread:
        source, sink = os.pipe()
        os.dup2(sink, descriptor)
        os.close(sink)

        def pump() -> None:
            while data := os.read(source, 1 << 16):
                # A line that is longer than the pipe comes in parts, close upon each other.
                goes_on = not data.endswith(b"\n") and bool(select.select([source], [], [], _PART_SECONDS)[0])
                self._write(framing.output_frames(self._node, stream, data, goes_on))

        thread = threading.Thread(target=pump, daemon=True)
        thread.start()
        return thread

    def _write(self, lines: list[bytes]) -> None:
        rest = memoryview(b"".join(lines))
        with self._writing:
            try:
                while rest:
                    rest = rest[os.write(self._output, rest) :]
            except OSError:
                os._exit(EXIT_HOST_LOST)

    def _listen(self) -> None:
        """Without its driver a launcher exits at once. Its keeper kills the ranks, and its peers miss it."""
        reader, silent_for, paused = framing.Reader(), 0, False
        # Waits are counted, not timed, so that a suspended job does not take its own sleep for silence.
        while paused or silent_for < sockets.limit() + 2 * BEAT_SECONDS:
            if not select.select([self._input], [], [], 1)[0]:
                silent_for += 1
                continue
            if not (data := os.read(self._input, 1 << 16)):
                break
            silent_for = 0
            for order in (json.loads(got.data) for got in reader.feed(data) if got.stream == framing.MESSAGE):
                paused = order["kind"] == "pause"
                if order["kind"] == "signal":
                    os.kill(os.getpid(), order["signum"])
                elif order["kind"] == "scene":
                    self.status_view_wanted.set()
                elif order["kind"] not in ("beat", "pause"):
                    self._orders.put(order)
        os._exit(EXIT_HOST_LOST)
