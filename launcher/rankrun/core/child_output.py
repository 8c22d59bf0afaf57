"""The standard error of rankrun's own child processes, which goes to the debug log and explains a death."""

import asyncio
import contextlib
import os

from rankrun.core.report import signal_name
from rankrun_preflight.guard import DEBUG_PREFIX, debug, quote

_MAX_LINE_BYTES = 1 << 20


class ErrorOutput:
    """What one child has printed. `child` is its name in messages, such as "the store"."""

    def __init__(self, child: str) -> None:
        self.is_empty = True
        self._child, self._partial_line, self._last_line = child, b"", ""

    def add(self, data: bytes) -> None:
        """Takes more output.

        Only whole lines are logged, so that no secret is split before it is redacted.
        """
        if data:
            self.is_empty = False
        *lines, partial_line = (self._partial_line + data).split(b"\n")
        self._partial_line = partial_line[-_MAX_LINE_BYTES:]
        for line in (line.decode(errors="replace") for line in lines if line.strip()):
            debug(f"{self._child}: {line}")
            if not line.startswith(DEBUG_PREFIX):
                self._last_line = line

    def describe_death(self, returncode: int, child: str = "") -> str:
        """A sentence that says how the child ended, with its last line of output.

        `child` names a fork that shares this output, if it was the fork that died.
        """
        self.add(b"\n")
        how = f"was killed by {signal_name(-returncode)}" if returncode < 0 else f"exited with {returncode}"
        last_line = f" (its last error line: {quote(self._last_line)})" if self._last_line else ""
        debug(death := f"{child or self._child} {how}{last_line}")
        return death


class ErrorPipe(ErrorOutput):
    """The output of a long-running child.

    The caller gives `sink` to the child, and then closes its own copy.
    """

    def __init__(self, child: str) -> None:
        super().__init__(child)
        self._source, self.sink = os.pipe()
        os.set_blocking(self._source, False)
        self._loop: asyncio.AbstractEventLoop | None = None

    def listen(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._source, self.read)

    def read(self) -> None:
        """Reads what has been printed so far, without blocking."""
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._source, _MAX_LINE_BYTES):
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
