"""Says what the watch cannot see in this process, and is the guard against our own faults in a rank."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The hook sets this to tell the agent, which reports each gap once for the whole job.
send: "Callable[..., None] | None" = None
_known: "set[str]" = set()
_unsent: "list[dict[str, Any]]" = []


def report(text: str, spoils_ledger: bool = False, code: str = "watch-limited") -> None:
    """An exception that is being handled goes to the debug log with it."""
    if text in _known:
        return
    _known.add(text)
    error = sys.exc_info()[1]
    _unsent.append({"code": code, "text": text, "spoils_ledger": spoils_ledger, "traceback": ""})
    if error and error.__traceback__ and "RANKRUN_DEBUG" in os.environ:
        import traceback

        _unsent[-1]["traceback"] = "".join(
            traceback.format_exception(type(error), error, error.__traceback__)
        )
    if send:
        flush()
    elif os.environ.get("LOCAL_RANK", "0") == "0":  # the ranks of a host all meet the same releases
        sys.stderr.write(f"rankrun: {text}\n")


def flush() -> None:
    """A template has no agent yet, and a thread may have no room left on its stack. Both try again later."""
    while send and _unsent:
        try:
            send(kind="gap", **_unsent[0])
        except (OSError, RecursionError):
            return
        del _unsent[:1]


class Guard:
    """A `with` block that reports and swallows our faults. `loss` says what the job then goes without."""

    def __init__(self, loss: str, give_up: "Callable[[], None] | None" = None) -> None:
        self._loss, self._give_up = loss, give_up

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: "BaseException | None", trace: object) -> bool:
        if error is None:
            return False
        is_ours = isinstance(error, Exception)
        try:
            is_ours = is_ours and not is_from_a_signal_handler(error)
            if self._give_up:  # even for the script's own error, which has left our work half done
                self._give_up()
            elif isinstance(error, RecursionError) or not is_ours:  # nothing is broken
                return is_ours
            why = (
                f"{type(error).__name__}: {error}" if is_ours else "a signal's handler interrupted the watch"
            )
            report(f"{self._loss}: {why}", spoils_ledger=bool(self._give_up))
        except Exception:  # such as a RecursionError again, which must stay the script's own
            pass
        return is_ours


def is_from_a_signal_handler(error: BaseException) -> bool:
    """A handler runs in the midst of our code, and is known by being given the frame that it interrupted."""
    trace = error.__traceback__
    while trace := trace and trace.tb_next:
        frame = trace.tb_frame
        if not frame.f_code.co_filename.startswith(os.path.dirname(__file__)):
            values = (each if type(each) is tuple else (each,) for each in frame.f_locals.values())
            if any(value is frame.f_back for several in values for value in several):
                return True
    return False
