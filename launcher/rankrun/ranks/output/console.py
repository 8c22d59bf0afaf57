"""The launcher's standard output and error, shared by many writers without tearing their lines."""

import asyncio
import errno
import os
import queue
import select
import threading
from collections.abc import Callable

_ERASE_LINE = b"\r\x1b[K"
_LONGEST_REPEATED = 1 << 16


class Console:
    """One output stream, on which a writer may leave a line unfinished, as a progress bar does.

    If another writer then writes to a terminal, the unfinished line is erased and drawn again below. In a
    file the line is ended, and is written again from its start when it continues.
    """

    def __init__(self, descriptor: int, on_error: Callable[[OSError], None]) -> None:
        self.descriptor = descriptor
        self.is_terminal = os.isatty(descriptor)
        self._on_error: Callable[[OSError], None] | None = on_error
        self._lock = threading.Lock()
        self._open_lines: dict[object, bytes] = {}
        self._owner: object | None = None

    def write(self, writer: object, text: bytes) -> None:
        with self._lock:
            start = self._open_lines.pop(writer, b"")
            displaced = self._owner if self._owner is not writer else None
            erasing = displaced is not None and self._can_erase(displaced)
            lead = b""
            if self._owner is not writer:
                redraws_itself = text.startswith(b"\r") and not text.startswith(b"\r\n")
                lead = b"" if redraws_itself else start
                if displaced is not None:
                    lead = (_ERASE_LINE if erasing else b"\n") + lead
            self._owner = None
            if not text.endswith(b"\n"):
                self._owner = writer
                self._open_lines[writer] = _visible_end(text if b"\n" in text else start + text)
            elif erasing:
                self._owner = displaced
                text += self._open_lines[displaced]
            self._emit(lead + text)

    def finish(self, writer: object) -> None:
        """Forgets a writer that has gone. Its last line stays as it is, with or without a newline."""
        if self.is_terminal and writer in self._open_lines and self._owner is not writer:
            self.write(writer, b"\n")
        with self._lock:
            self._open_lines.pop(writer, None)

    def _can_erase(self, writer: object) -> bool:
        if not self.is_terminal or not (line := self._open_lines.get(writer)):
            return False
        try:
            columns = os.get_terminal_size(self.descriptor).columns or 80
        except OSError:
            return False
        return len(line.decode(errors="replace").rstrip("\r")) <= columns

    def _emit(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self.descriptor], [])
            except OSError as error:
                # Later writes are still tried, because a full disk may get space again.
                if self._on_error:
                    self._on_error(error)
                    self._on_error = None
                return


class Consoles:
    """Standard output and error, and rankrun's own messages, which never block on a slow reader."""

    def __init__(self) -> None:
        self.stderr = Console(2, lambda _: None)
        shared = os.path.sameopenfile(1, 2)
        self.stdout = self.stderr if shared else Console(1, self._stdout_failed)
        self._messages: queue.Queue[str] = queue.Queue()
        threading.Thread(target=self._write_messages, daemon=True).start()

    def say(self, text: str) -> None:
        self.show(f"rankrun: {text}")

    def show(self, text: str) -> None:
        self._messages.put(text)

    async def caught_up(self) -> None:
        while self._messages.unfinished_tasks:
            await asyncio.sleep(0.002)

    def _write_messages(self) -> None:
        while True:
            self.stderr.write(self, f"{self._messages.get()}\n".encode(errors="backslashreplace"))
            self._messages.task_done()

    def _stdout_failed(self, error: OSError) -> None:
        cause = "was closed by its reader" if error.errno == errno.EPIPE else f"failed ({error.strerror})"
        self.say(f"standard output {cause}; the job continues without it")


def _visible_end(text: bytes) -> bytes:
    """What a terminal would show of the last line."""
    line = text[text.rfind(b"\n") + 1 :]
    line = line[line.rstrip(b"\r").rfind(b"\r") + 1 :]
    return line if len(line) <= _LONGEST_REPEATED else b""
