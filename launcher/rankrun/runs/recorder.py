"""Keeps a run's record from a thread, since the home folder may be on storage that hangs."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from rankrun.core.report import Report
from rankrun.core.status_view import StatusView
from rankrun_preflight.guard import Guard

_POLL_SECONDS = 1.0
_LAST_WRITE_SECONDS = 3.0


class Record(Protocol):
    """A run folder, or the way to a driver that has one."""

    id: str

    def begin(self, report: Report) -> None: ...
    def status_view_wanted(self) -> bool: ...
    def show(self, status_view: StatusView) -> None: ...
    def end(self, report: Report) -> None: ...


class RunRecorder:
    """It holds the latest `scene`, and writes nothing until it is opened.

    `fault` tells of a fault of ours in the record. Storage that cannot be written is none.
    """

    def __init__(self, record: Record | None) -> None:
        self.status_view: StatusView | None = None
        self.fault = ""
        self._record = record
        self._errands: queue.SimpleQueue[Callable[[Record], None] | None] = queue.SimpleQueue()
        self._writing: asyncio.Future[None] | None = None

    def open(self, ask_for_status_view: Callable[[], None]) -> None:
        if self._record:
            loop = asyncio.get_running_loop()
            self._writing = writing = loop.create_future()
            arguments = (self._record, loop, ask_for_status_view, lambda: writing.set_result(None))
            with self._guard():
                threading.Thread(target=self._write, args=arguments, daemon=True).start()

    def begin(self, report: Report) -> None:
        self.status_view = None
        self._ask(lambda record: record.begin(report))

    def show(self, status_view: StatusView) -> None:
        self.status_view = status_view
        self._ask(lambda record: record.show(status_view))

    async def end(self, report: Report) -> str:
        """Returns the id by which `rankrun explain` finds the run, if it does."""
        if not (self._record and self._writing):
            return ""
        self._ask(lambda record: record.end(report))
        self._errands.put(None)
        await asyncio.wait([self._writing], timeout=_LAST_WRITE_SECONDS)
        return self._record.id

    def _ask(self, errand: Callable[[Record], None]) -> None:
        if self._writing:
            self._errands.put(errand)

    def _write(
        self,
        record: Record,
        loop: asyncio.AbstractEventLoop,
        ask_for_status_view: Callable[[], None],
        on_done: Callable[[], None],
    ) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while True:
                try:
                    errand = self._errands.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    with self._guard():
                        if record.status_view_wanted():
                            loop.call_soon_threadsafe(ask_for_status_view)
                    continue
                if errand is None:
                    break
                with self._guard():
                    errand(record)
            loop.call_soon_threadsafe(on_done)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        with Guard("the run folder") as guard:
            yield
        if guard.fault and not isinstance(guard.error, OSError):
            self.fault = guard.note
