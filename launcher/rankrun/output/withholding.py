"""Keeps an announced traceback off the console, so that the verdict can show it once for all ranks."""

import threading
from collections import deque

from rankrun.diagnose.tracebacks import plain


class Withholder:
    """Only lines that match the announced text, in order, are held; anything else passes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expected: deque[str] = deque()
        self._held: list[bytes] = []

    def expect(self, traceback: str) -> None:
        with self._lock:
            self._expected = deque(line for line in traceback.split("\n") if line.strip())

    def sift(self, lines: bytes) -> bytes:
        """The whole `lines` that are not part of the traceback."""
        with self._lock:
            if not self._expected:
                return lines
            return b"".join(self._sift_line(line + b"\n") for line in lines.split(b"\n")[:-1])

    def release(self) -> bytes:
        with self._lock:
            held, self._held = self._held, []
            self._expected.clear()
            return b"".join(held)

    def _sift_line(self, line: bytes) -> bytes:
        if not self._expected:
            return line
        text = plain(line.decode(errors="replace"))[:-1]
        if text == self._expected[0]:
            self._expected.popleft()
        elif text.endswith(self._expected[0]) and not self._held:
            self._expected.popleft()
            return line  # it began on the line of a progress bar
        elif text.strip() or not self._held:
            return line
        self._held.append(line)
        return b""
