"""Writes a run's record from a thread, since the home directory may be on storage that hangs."""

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
    """Where a run is recorded: a run directory, or the connection to a driver that has one."""

    id: str

    def begin(self, report: Report) -> None: ...
    def status_view_wanted(self) -> bool: ...
    def show(self, status_view: StatusView) -> None: ...
    def end(self, report: Report) -> None: ...


class RunRecorder:
    """Passes a run's events to its `Record`, and keeps the latest `status_view`.

    It writes nothing until opened. `fault` describes a bug of ours in the recording. Storage that cannot be
    written does not count as one.
    """

    def __init__(self, record: Record | None) -> None:
        self.status_view: StatusView | None = None
        self.fault = ""
        self._record = record
        self._tasks: queue.SimpleQueue[Callable[[Record], None] | None] = queue.SimpleQueue()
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
        self._submit(lambda record: record.begin(report))

    def show(self, status_view: StatusView) -> None:
        self.status_view = status_view
        self._submit(lambda record: record.show(status_view))

    async def end(self, report: Report) -> str:
        """Writes the final report. Returns the id by which `rankrun explain` finds the run, or ""."""
        if not (self._record and self._writing):
            return ""
        self._submit(lambda record: record.end(report))
        self._tasks.put(None)
        await asyncio.wait([self._writing], timeout=_LAST_WRITE_SECONDS)
        return self._record.id

    def _submit(self, task: Callable[[Record], None]) -> None:
        if self._writing:
            self._tasks.put(task)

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
                    task = self._tasks.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    with self._guard():
                        if record.status_view_wanted():
                            loop.call_soon_threadsafe(ask_for_status_view)
                    continue
                if task is None:
                    break
                with self._guard():
                    task(record)
            loop.call_soon_threadsafe(on_done)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        with Guard("the run directory") as guard:
            yield
        if guard.fault and not isinstance(guard.error, OSError):
            self.fault = guard.note
