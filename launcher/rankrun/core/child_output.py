"""The error output of rankrun's own child processes. It goes to the debug log, and explains their death."""

import asyncio
import contextlib
import os

from rankrun.core.report import signal_name
from rankrun_preflight.guard import DEBUG_PREFIX, debug, quote

_LONGEST_HELD = 1 << 20


class ErrorOutput:
    """What one child has printed. `child` names it in a sentence, as "the store" does."""

    def __init__(self, child: str) -> None:
        self.is_empty = True
        self._child, self._unended, self._last_line = child, b"", ""

    def add(self, data: bytes) -> None:
        """Only whole lines are logged, so that no secret is split before it is scrubbed."""
        self.is_empty &= not data
        *lines, unended = (self._unended + data).split(b"\n")
        self._unended = unended[-_LONGEST_HELD:]
        for line in (line.decode(errors="replace") for line in lines if line.strip()):
            debug(f"{self._child}: {line}")
            if not line.startswith(DEBUG_PREFIX):
                self._last_line = line

    def describe_death(self, returncode: int, child: str = "") -> str:
        """`child` names a fork that shares this output, if that is what died."""
        self.add(b"\n")
        how = f"was killed by {signal_name(-returncode)}" if returncode < 0 else f"exited with {returncode}"
        said = f" (its last error line: {quote(self._last_line)})" if self._last_line else ""
        debug(death := f"{child or self._child} {how}{said}")
        return death


class ErrorPipe(ErrorOutput):
    """For a child that runs on. Whoever starts it gives it `sink`, and closes that."""

    def __init__(self, child: str) -> None:
        super().__init__(child)
        self._source, self.sink = os.pipe()
        os.set_blocking(self._source, False)
        self._loop: asyncio.AbstractEventLoop | None = None

    def listen(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._source, self.read)

    def read(self) -> None:
        """Takes in what has been printed so far."""
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._source, _LONGEST_HELD):
                self.add(data)
            elif self._loop:
                self._loop.remove_reader(self._source)

    def describe_death(self, returncode: int, child: str = "") -> str:
        self.read()
        return super().describe_death(returncode, child)

    def close(self) -> None:
        self.read()
        if self._loop:
            self._loop.remove_reader(self._source)
        os.close(self._source)
