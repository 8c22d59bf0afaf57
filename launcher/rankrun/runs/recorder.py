"""Passes a run's events to its record and to the user's receivers, none of which may hold up the job.

The record is written from a thread, since the home directory may be on storage that hangs.
"""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rankrun.core.report import JobMetrics, Report
from rankrun.core.status_view import StatusView
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard

if TYPE_CHECKING:
    from rankrun.protocol.messages import NodeInfo

_POLL_SECONDS = 1.0
_LAST_WRITE_SECONDS = 3.0
# How long the receivers may go on after the job has ended, and then take to stop what they have started.
LAST_DELIVERY_SECONDS = 8.0
_STOP_SECONDS = 0.5


class Record:
    """Where a run is recorded. A subclass overrides the methods for the events that it records."""

    id: str = ""

    def begin(self, report: Report) -> None:
        """The ranks are about to start or restart."""

    def warn(self, finding: Finding) -> None:
        """The job got a warning while it ran. The same one may come more than once."""

    def measure(self, metrics: JobMetrics) -> None:
        """The job's figures or its incidents have changed."""

    def status_view_wanted(self) -> bool:
        return False

    def show(self, status_view: StatusView) -> None:
        """The watch has a new view of the ranks."""

    def end(self, report: Report) -> None:
        """The job has ended."""


class Receiver(Record):
    """A record that tells someone about the job. It works in threads of its own, and only `close` blocks.

    Before `end`, its `id` is set to that of the run directory.
    """

    name: str  # as in "the metrics file"
    options: tuple[str, ...] = ()  # those that asked for it

    def open(self, on_fault: Callable[[str], None]) -> None:
        """This process speaks for the job. Any thread may call `on_fault` with a message for the user."""

    def close(self, deadline: float) -> None:
        """Waits for the last delivery, at most until the deadline on the monotonic clock."""


def unused_receivers(nodes: "Sequence[NodeInfo]") -> str:
    """A note on the receivers that some launchers have and the coordinator lacks, or ""."""
    used = {name for node in nodes if node.is_coordinator for name in node.receivers}
    if not (unused := sorted({name for node in nodes for name in node.receivers} - used)):
        return ""
    verb = "has" if len(unused) == 1 else "have"
    return (
        f"{' and '.join(unused)} {verb} no effect, since only the launcher that coordinates the job "
        "uses these options; give every launcher the same ones"
    )


class RunRecorder:
    """Passes a run's events to its `Record` and its `Receiver`s, and keeps the latest `status_view`.

    It writes nothing until opened. `fault` describes a bug of ours in the recording. Storage that cannot be
    written does not count as one.
    """

    def __init__(self, record: Record | None, receivers: Sequence[Receiver] = ()) -> None:
        self.receiver_options = tuple(option for receiver in receivers for option in receiver.options)
        self.status_view: StatusView | None = None
        self.fault = ""
        self._record = record
        self._tasks: queue.SimpleQueue[Callable[[Record], None] | None] = queue.SimpleQueue()
        self._writing: asyncio.Future[None] | None = None
        self._given_receivers = receivers
        self._receivers: Sequence[Receiver] = ()  # those that are open
        self._broken: set[Receiver] = set()
        self._last_notes: list[str] = []
        self._say: Callable[[str], None] = self._last_notes.append
        self._deadline = 0.0

    def open(self, ask_for_status_view: Callable[[], None], say: Callable[[str], None] | None = None) -> None:
        """`say` prints that a receiver has failed, and must not block. Without it, `close` returns that."""
        self._say = say or self._say
        self.open_receivers()
        if self._record:
            loop = asyncio.get_running_loop()
            self._writing = writing = loop.create_future()
            arguments = (self._record, loop, ask_for_status_view, lambda: writing.set_result(None))
            with self._guard():
                threading.Thread(target=self._write, args=arguments, daemon=True).start()

    def open_receivers(self) -> None:
        """On its own, this is for a launcher that has to tell of the job's end, since no coordinator will."""
        if not self._receivers:
            self._receivers = self._given_receivers
            self._tell(lambda receiver: receiver.open(lambda text: self._say(text)))

    def begin(self, report: Report) -> None:
        self.status_view = None
        self._submit(lambda record: record.begin(report))

    def show(self, status_view: StatusView) -> None:
        self.status_view = status_view
        self._submit(lambda record: record.show(status_view))

    def warn(self, finding: Finding) -> None:
        self._submit(lambda record: record.warn(finding))

    def measure(self, metrics: JobMetrics) -> None:
        self._submit(lambda record: record.measure(metrics))

    async def end(self, report: Report) -> str:
        """Writes the final report. Returns the id by which `rankrun explain` finds the run, or ""."""
        run_id = ""
        self._say = self._last_notes.append  # the console is about to close
        if self._record and self._writing:
            self._tasks.put(lambda record: record.end(report))
            self._tasks.put(None)
            await asyncio.wait([self._writing], timeout=_LAST_WRITE_SECONDS)
            run_id = self._record.id
        # The receivers come second, so that they can run `rankrun explain`.
        for receiver in self._receivers:
            receiver.id = run_id
        self._deadline = time.monotonic() + LAST_DELIVERY_SECONDS + _STOP_SECONDS
        self._tell(lambda receiver: receiver.end(report))
        return run_id

    def close(self) -> list[str]:
        """After `end`, waits briefly for the receivers. Returns the messages that are yet to be printed."""
        self._tell(lambda receiver: receiver.close(self._deadline))
        notes = self._last_notes.copy()
        self._last_notes.clear()
        return notes

    def end_again(self, report: Report) -> None:
        """Corrects the final report after `close`, as when a requeue has failed. `close` must follow."""

        async def reopen_and_end() -> None:
            self._tell(lambda receiver: receiver.open(self._say))
            if self._writing:
                self.open(lambda: None)
            await self.end(report)

        asyncio.run(reopen_and_end())

    def _submit(self, task: Callable[[Record], None]) -> None:
        if self._writing:
            self._tasks.put(task)
        self._tell(task)

    def _tell(self, task: Callable[[Receiver], None]) -> None:
        for receiver in self._receivers:
            with Guard(receiver.name) as guard:
                task(receiver)
            if guard.fault and receiver not in self._broken:
                self._broken.add(receiver)
                self._say(guard.note)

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
