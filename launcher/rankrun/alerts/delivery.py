"""Delivers a job's events to one destination, in order, from a thread that the job never waits for."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Protocol

from rankrun.alerts.events import Event, EventStream, JobName
from rankrun.core.report import JobMetrics, Report
from rankrun.runs.recorder import LAST_DELIVERY_SECONDS, Receiver
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard, debug
from rankrun_preflight.threads import start_thread

MAX_WAITING = 100
POLL_SECONDS = 0.02
_DELIVERY_SECONDS = 30.0
# Once the job has ended, earlier events get this long, so that a receiver that hangs is still sent the end.
_BACKLOG_SECONDS = LAST_DELIVERY_SECONDS / 2
_RETRY_PAUSES = (0.5, 1.0, 3.0, 8.0)
_RETRIES_AFTER_THE_END = 2


class DeliveryError(Exception):
    """An event was not delivered. It `may_retry` only if it certainly has not been accepted."""

    def __init__(self, reason: str, may_retry: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.may_retry, self.retry_after = may_retry, retry_after


class Destination(Protocol):
    name: str  # as in "the webhook"
    option: str

    def send(self, body: bytes, is_late: Callable[[], bool]) -> None:
        """Raises `DeliveryError` on a failure, and as soon as `is_late()` holds."""


class Notifier(Receiver):
    """Sends a run's events to its destinations, none of which waits for another."""

    name = "the sending of events"

    def __init__(self, job: JobName, scrub: Callable[[str], str], destinations: list[Destination]) -> None:
        self._outboxes = [Outbox(destination) for destination in destinations]
        self._scrub, self.options = scrub, tuple(destination.option for destination in destinations)
        self._events = EventStream(job, scrub, self._post)

    def open(self, on_fault: Callable[[str], None]) -> None:
        for outbox in self._outboxes:
            outbox.open(lambda text: on_fault(self._scrub(text)))

    def begin(self, report: Report) -> None:
        self._events.begin(report)

    def warn(self, finding: Finding) -> None:
        self._events.warn(finding)

    def measure(self, metrics: JobMetrics) -> None:
        self._events.note_incidents(metrics.incidents)

    def end(self, report: Report) -> None:
        self._events.end(report, self.id)

    def close(self, deadline: float) -> None:
        for outbox in self._outboxes:
            outbox.close(deadline)

    def _post(self, event: Event) -> None:
        for outbox in self._outboxes:
            outbox.post(event)


class Outbox:
    """The events that wait for one destination. Only its first failure is reported."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._waiting: deque[Event] = deque()
        self._changed = threading.Condition()
        self._dropped = 0
        self._ended_at = math.inf
        self._on_fault: Callable[[str], None] | None = None
        self._delivering: Future[None] | None = None

    def open(self, on_fault: Callable[[str], None]) -> None:
        self._on_fault, self._ended_at = on_fault, math.inf
        self._delivering = start_thread(self._deliver_all)

    def post(self, event: Event) -> None:
        """Never blocks. A full queue loses its oldest warning, or else its oldest event."""
        with self._changed:
            if len(self._waiting) >= MAX_WAITING:
                warnings = (each for each in self._waiting if each.kind == "warning")
                self._waiting.remove(next(warnings, self._waiting[0]))
                self._drop("too many events were waiting for it")
            self._waiting.append(event)
            if event.kind == "end":
                self._ended_at = time.monotonic()
            self._changed.notify()

    def close(self, deadline: float) -> None:
        """Waits until the end has been delivered or given up."""
        if self._delivering and self._ended_at < math.inf:
            wait([self._delivering], max(0.0, deadline - time.monotonic()))

    def _deliver_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                event = self._waiting.popleft()
            with Guard(f"the delivery to {self._destination.name}") as guard:
                try:
                    self._deliver(event)
                except DeliveryError as error:
                    self._drop(str(error))
            if guard.fault:
                self._drop(guard.fault)
            if event.kind == "end":
                return

    def _deliver(self, event: Event) -> None:
        began = time.monotonic()
        seconds_after_the_end = LAST_DELIVERY_SECONDS if event.kind == "end" else _BACKLOG_SECONDS

        def seconds_left() -> float:
            return min(began + _DELIVERY_SECONDS, self._ended_at + seconds_after_the_end) - time.monotonic()

        if seconds_left() <= 0:
            raise DeliveryError("it was still busy with earlier events when the job ended")
        for retries, pause in enumerate((*_RETRY_PAUSES, math.inf)):
            try:
                self._destination.send(event.encode(self._dropped), lambda: seconds_left() <= 0)
            except DeliveryError as error:
                retry_at = time.monotonic() + max(pause, error.retry_after)
                while time.monotonic() < retry_at:
                    delays_exit = self._ended_at < math.inf and retries >= _RETRIES_AFTER_THE_END
                    if not error.may_retry or delays_exit or retry_at >= time.monotonic() + seconds_left():
                        raise
                    time.sleep(POLL_SECONDS)
            else:
                debug(f"{self._destination.name} has taken the {event.kind} event")
                return

    def _drop(self, reason: str) -> None:
        with self._changed:
            self._dropped += 1
            if self._dropped == 1 and self._on_fault:
                self._on_fault(f"{self._destination.name} failed, which does not affect the job: {reason}")
