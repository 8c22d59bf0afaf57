"""Notices when the script catches an error that a real run may not have, and so takes another way."""

import os
import sys
import textwrap
import traceback

from rankrun.rehearsal.worker import journal

_OF_STAND_INS = (RuntimeError, AssertionError, AttributeError, TypeError)
_FRAMEWORKS = (os.path.dirname(__file__), "/torch/", "/jax/")
_MOST_TOLD, _MAX_TEXT = 1000, 160
_told = 0


def note_caught() -> None:
    """Called at the start of each of the script's handlers."""
    global _told
    error = sys.exc_info()[1]
    if error is None or _told >= _MOST_TOLD:
        return
    is_confined = isinstance(error, OSError) and "rehearsal" in str(error)
    if is_confined or (isinstance(error, _OF_STAND_INS) and _is_a_frameworks(error)):
        _told += 1
        what = f"{type(error).__name__}: {textwrap.shorten(str(error), _MAX_TEXT)}".rstrip(": .")
        who, site = f"rank {journal.role.rank}", "".join(journal.site()[:1])
        text = f"{who} caught an error at {site} that may be the rehearsal's ({what})"
        journal.write("unlike" if is_confined else "caught", text=text)


def _is_a_frameworks(error: BaseException) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    owner = getattr(error, "obj", None)  # of a missing attribute
    is_a_stand_in = type(owner).__module__.startswith(__package__ or "")
    return is_a_stand_in or any(part in file for file in files for part in _FRAMEWORKS)
