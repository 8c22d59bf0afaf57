"""Where there is no Landlock: refuses the writes by Python code that have got past the diversion."""

import errno
import os
import posix
import sys
from typing import Any

from rankrun.rehearsal.worker.sandbox import overlay
from rankrun.rehearsal.worker.sandbox.writing import WRITES

# The audit events that change a file, and how many of their first arguments are paths.
_CHANGES = {"os.link": 2, "os.rename": 2, "os.remove": 1, "os.rmdir": 1, "os.mkdir": 1, "os.truncate": 1}


def install() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _CHANGES:
        for path in arguments[: _CHANGES[event]]:
            _require_private(path)
    elif event == "open" and arguments[2] & WRITES and not _has_an_opener(arguments):
        _require_private(arguments[0])


def _has_an_opener(arguments: tuple[Any, ...]) -> bool:
    """A file object announces the script's path before its opener diverts it. Only those have a mode."""
    return arguments[1] is not None and sys._getframe(2).f_globals.get("__package__") == __package__


def _require_private(path: Any) -> None:
    if isinstance(path, int):
        return
    location = os.path.normpath(os.path.join(posix.getcwd(), os.fsdecode(path)))
    if not overlay.is_private(location) and not overlay.is_kernels(location):
        raise OSError(errno.EACCES, "The rehearsal cannot divert this write, and so refuses it", path)
