"""Runs work that may hang in a thread that can be abandoned.

The threads are daemons. A thread that is blocked on a dead mount or a hung driver cannot be stopped, and any
other kind would keep the process from exiting, even on Ctrl-C.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as DeadlineError  # not the built-in one before Python 3.11
from typing import TypeVar

__all__ = ["DeadlineError", "run_with_deadline", "start_thread"]

_T = TypeVar("_T")


def run_with_deadline(work: Callable[[], _T], seconds: float) -> _T:
    """Returns or raises what `work` does. At the deadline, raises `DeadlineError` and leaves it running."""
    return start_thread(work).result(seconds)


def start_thread(work: Callable[[], _T]) -> Future[_T]:
    """Starts `work`. The future gets its result or its exception, and cannot be cancelled."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (it is raised again in the thread that waits)
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
