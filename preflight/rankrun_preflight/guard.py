"""The one guard against bugs in rankrun itself, and the debug log that shows them.

A bug in a check, in the watch or in the run's record must not cost the job. The guard ends the part that
broke, and its caller reports that part as unchecked or unwatched.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType

from rankrun_preflight.redaction import Redactor

DEBUG_VARIABLE = "RANKRUN_DEBUG"
DEBUG_PREFIX = "rankrun debug "
_LONGEST_LINE = 600

_redactor: Redactor | None = None


def use_redactor(redactor: Redactor) -> None:
    """Sets the redactor for errors and the debug log. The default knows this process's own secrets."""
    global _redactor
    _redactor = redactor


def is_debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "").lower() not in ("", "0", "false", "no", "off")


def debug(text: str) -> None:
    """Writes to standard error if `RANKRUN_DEBUG` is set."""
    if is_debugging():
        prefix = f"{DEBUG_PREFIX}{time.strftime('%H:%M:%S')} [{os.uname().nodename}:{os.getpid()}] "
        with contextlib.suppress(OSError):  # a closed stderr must not end the job
            sys.stderr.write("".join(f"{prefix}{line}\n" for line in _scrub(text).splitlines()))


def quote(error: str) -> str:
    """An error's text on one line, without secrets. It is cut last, since half a secret is not recognised."""
    return " ".join(_scrub(error).split())[:_LONGEST_LINE]


class Guard:
    """A `with` block that logs and swallows any exception, `unless` it is of that type.

    Afterwards `error` is the exception and `fault` describes it. They are None and empty if there was none.
    """

    def __init__(self, part: str, unless: type[Exception] | None = None) -> None:
        self._part, self._unless = part, unless or ()
        self.error: Exception | None = None
        self.fault = ""

    @property
    def note(self) -> str:
        """The fault as a sentence that names the part, or an empty string."""
        return self.fault and f"{self._part} broke: {self.fault}"

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or isinstance(error, self._unless):
            return False
        import traceback

        # `repr` is avoided, because its escapes would hide a secret from the redactor.
        summary = quote(f"{type(error).__name__}: {error}").removesuffix(":")
        hint = f"; set {DEBUG_VARIABLE}=1 for the traceback"
        self.error, self.fault = error, summary.removesuffix(hint) + hint
        debug(f"{self._part} broke:\n{''.join(traceback.format_exception(error))}")
        return True


@contextlib.contextmanager
def guard_and_report(part: str, on_fault: Callable[[str], None]) -> Iterator[None]:
    """A guard for a part that has no result to mark as unchecked. `on_fault` gets the guard's note."""
    with Guard(part) as guard:
        yield
    if guard.fault:
        on_fault(guard.note)


def _scrub(text: str) -> str:
    try:
        return (_redactor or Redactor(os.environ, sys.argv)).scrub(text)
    except Exception as error:  # noqa: BLE001 (the guard itself must not raise)
        return f"(withheld, since the removal of secrets broke with {type(error).__name__})"
