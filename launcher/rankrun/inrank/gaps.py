"""Reports gaps in what the watch sees of this process, and holds the guard against rankrun's own faults."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The hook sets this to a function that sends to the agent, which reports each gap once per job.
send: "Callable[..., None] | None" = None
_reported: "set[str]" = set()
_unsent: "list[dict[str, Any]]" = []


def report(text: str, invalidates_records: bool = False, code: str = "watch-limited") -> None:
    """Reports a gap once. If an exception is being handled, its traceback goes to the debug log.

    `invalidates_records` tells the agent that this process's recorded collectives can no longer be trusted.
    """
    if text in _reported:
        return
    _reported.add(text)
    error = sys.exc_info()[1]
    _unsent.append({"code": code, "text": text, "invalidates_records": invalidates_records, "traceback": ""})
    if error and error.__traceback__ and "RANKRUN_DEBUG" in os.environ:
        import traceback

        _unsent[-1]["traceback"] = "".join(
            traceback.format_exception(type(error), error, error.__traceback__)
        )
    if send:
        flush()
    elif os.environ.get("LOCAL_RANK", "0") == "0":  # all ranks of a host would print the same line
        sys.stderr.write(f"rankrun: {text}\n")


def flush() -> None:
    """Sends the queued reports.

    Sending fails in the forkserver, which has no agent yet, and in a thread whose stack is nearly full. The
    reports then stay queued for the next call.
    """
    while send and _unsent:
        try:
            send(kind="gap", **_unsent[0])
        except (OSError, RecursionError):
            return
        del _unsent[:1]


class UnsupportedError(Exception):
    """A known limit of rankrun. Its message is a whole explanation, so it is shown without the type."""


class Guard:
    """A `with` block that reports and swallows rankrun's own exceptions, and lets the script's through.

    `consequence` says what the job loses by a fault. `give_up` is called if the guarded work cannot be
    resumed.
    """

    def __init__(self, consequence: str, give_up: "Callable[[], None] | None" = None) -> None:
        self._consequence, self._give_up = consequence, give_up

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: "BaseException | None", trace: object) -> bool:
        if error is None:
            return False
        is_ours = isinstance(error, Exception)
        try:
            is_ours = is_ours and not is_from_a_signal_handler(error)
            if self._give_up:  # also for the script's own exception, which left our work half done
                self._give_up()
            elif isinstance(error, RecursionError) or not is_ours:  # nothing is broken, so there is no gap
                return is_ours
            report(f"{self._consequence}: {_reason(error, is_ours)}", invalidates_records=bool(self._give_up))
        except Exception:  # noqa: BLE001
            # The guard must never raise. Reporting may itself fail, as with a second RecursionError.
            pass
        return is_ours


def _reason(error: BaseException, is_ours: bool) -> str:
    if not is_ours:
        return "a signal handler interrupted the watch"
    if isinstance(error, UnsupportedError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def is_from_a_signal_handler(error: BaseException) -> bool:
    """Whether the script's signal handler raised the exception while our code was running.

    A handler is recognized by its arguments: it is given the frame that it interrupted.
    """
    trace = error.__traceback__
    while trace := trace and trace.tb_next:
        frame = trace.tb_frame
        if not frame.f_code.co_filename.startswith(os.path.dirname(__file__)):
            values = (each if type(each) is tuple else (each,) for each in frame.f_locals.values())
            if any(value is frame.f_back for several in values for value in several):
                return True
    return False
