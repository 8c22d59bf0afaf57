"""Follows one speaker's Python tracebacks, line by line."""

import re
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from rankrun.core.tracebacks import user_locations
from rankrun.logs.clues import Clue
from rankrun_preflight.findings import Location

_HEADER = "Traceback (most recent call last)"
_PATIENCE = 60  # other lines, before a traceback is taken to have been cut off
_MAX_FRAMES = 200
_FRAME = re.compile(
    r'File "(?P<file>[^"]{1,500})", line (?P<line>\d{1,9})(?:, in (?P<function>\S+))?'
    r"|│ (?P<rich>[^\s│]{1,500}):(?P<rich_line>\d{1,9}) in "
)
_EXCEPTION = re.compile(
    r"[ |]{0,8}(?P<type>(?:[A-Za-z_]\w{0,80}\.(?:<locals>\.)?){0,12}[A-Za-z_]\w{0,80})(?:\(\w{1,80}\))?(?::"
    r"(?: |$)|$)"
)
_USUAL_NAME = re.compile(r"(?:Error|Exception|Interrupt|SystemExit|Iteration|\.\w*error|\.timeout|\.Empty)$")
_BEHIND_A_PREFIX = re.compile(r"(?<=[\]:>|] )(?=[A-Za-z_][\w.]{0,120}(?:Error|Exception): )")
_SURVIVED = re.compile(r"Exception ignored|--- Logging error|Error in atexit")
_LOGGED_MILDLY = re.compile(r"^[WIV]\d{4} |\b(?:WARNING|DEBUG)\b")
_WARNED_OF = re.compile(r"\b(?:WARNING|DEBUG)\b.*(?i:retry|fail|error|exception|ignor)")
_LABELS = ("Warning", "Note", "Info", "Epoch", "Step", "Loss")
_TOP = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_CHILD = re.compile(
    r"-- Process (\d{1,4}) terminated with the following error|Exception in device=\w+:(\d{1,4})"
)

Setting = Literal["plain", "ignored", "thread"]


@dataclass
class Traceback:
    setting: Setting = "plain"
    lead: str = ""  # what stood before the header, or on the line above
    column: int = 0
    local: int | None = None
    is_uncaught: bool = False
    earlier: Clue | None = None  # the exception that this one is chained to
    is_original: bool = False  # a worker's, quoted in the message of `earlier`
    frames: deque[Location] = field(default_factory=lambda: deque(maxlen=_MAX_FRAMES))
    others: int = 0  # unfinished tracebacks of unlabelled processes, whose frames are mixed in
    is_mixed: bool = False
    exception: str = ""
    text: str = ""

    def locations(self) -> tuple[Location, ...]:
        own, counts = own_lines(self.frames), Counter(self.frames)
        # Mixed frames still place it if the processes all have the same ones.
        return () if self.is_mixed and any(counts[frame] < 2 for frame in own) else own


class Follower:
    def __init__(self) -> None:
        self.last: Clue | None = None  # of the last traceback; the reader sets it
        self._open: Traceback | None = None
        self._previous = ""
        self._source = ""
        self._after_frame = False
        self._strays = 0
        self._setting: Setting = "plain"

    def feed(self, text: str, by_hook: bool) -> Traceback | bool:
        """The traceback that this line ends, or else whether the line is part of one.

        `by_hook` says that it has the prefix which torch gives only to uncaught exceptions.
        """
        previous, self._previous = self._previous, text
        if (column := text.find(_HEADER)) >= 0:
            if self._open and not by_hook and self._strays < _PATIENCE // 6 and self._open.setting == "plain":
                self._open.others += 1
                self._open.is_mixed = True
            else:
                self._open, self._strays = self._begin(text[:column], previous, by_hook), 0
            self._after_frame = False
            return True
        if ('File "' in text or "│" in text) and (frame := _FRAME.search(text)):
            self._add(frame, previous)
            return True
        if not (traceback := self._open):
            return False
        after_frame, self._after_frame = self._after_frame, False
        if self._ends(traceback, text, by_hook, previous):
            self._open = (
                replace(traceback, others=traceback.others - 1, earlier=None) if traceback.others else None
            )
            return traceback
        if text[traceback.column :].startswith(("  ", "│")) and (after_frame or text[0] == "│"):
            self._source = text
            return True
        self._strays += 1
        if self._strays > _PATIENCE:
            self._open = None
        return False

    def _begin(self, lead: str, previous: str, by_hook: bool) -> Traceback:
        traceback = Traceback(lead=lead + " " + previous[:200], column=len(lead), is_uncaught=by_hook)
        if _SURVIVED.search(previous[:200]) or _LOGGED_MILDLY.search(lead):
            traceback.setting = "ignored"
        elif "Exception in thread" in previous or _WARNED_OF.search(previous[:200]):
            traceback.setting = "thread" if not by_hook else "plain"
        if child := _CHILD.search(previous):
            traceback.local = int(child[1] or child[2])
        traceback.is_original = lead.endswith("Original ")
        if traceback.is_original or any(words in previous for words in _CHAINED):
            traceback.earlier = self.last
            traceback.column *= not traceback.is_original
            if self.last is None:
                traceback.setting = self._setting
        self._setting = traceback.setting
        return traceback

    def _add(self, frame: re.Match[str], previous: str) -> None:
        if not self._open and " ray::" in previous:  # Ray quotes a task's frames with no header
            self._open = Traceback(is_uncaught=True)
        elif not self._open:  # its header was cut off or mixed up, or it is a syntax error's
            self._open = Traceback(setting="thread", column=max(frame.start() - 2, 0))
        if not self._open.frames and frame["function"] in _TOP:
            self._open.is_uncaught = True
        self._open.frames.append(
            Location(frame["file"] or frame["rich"], int(frame["line"] or frame["rich_line"]))
        )
        self._after_frame, self._strays = True, 0

    def _ends(self, traceback: Traceback, text: str, by_hook: bool, previous: str) -> bool:
        starts = [0, traceback.column]
        if traceback.column and (prefixed := _BEHIND_A_PREFIX.search(text)):
            starts.append(prefixed.start())
        for start in starts:
            if not (match := _EXCEPTION.match(text, start)):
                continue
            name = match["type"]
            last = name.rpartition(".")[2]
            # Other ranks' lines come in between, and "Epoch: 3" is no exception.
            is_class = last[0].isupper() and not last.isupper() and match.start("type") == start
            in_place = previous.startswith("    ") and text[match.end() : match.end() + 1].isalpha()
            is_likely = by_hook or "." in name or last in self._source or (in_place and last not in _LABELS)
            if _USUAL_NAME.search(name) or (is_class and is_likely):
                traceback.exception, traceback.text = last, text[match.start("type") :]
                return True
        return False


def own_lines(frames: Iterable[Location]) -> tuple[Location, ...]:
    """Of frames that are outermost first, the user's own, innermost first."""
    return user_locations("\n".join(f'File "{frame.file}", line {frame.line}' for frame in frames))


def bare_exception(text: str) -> str:
    """The type, if the line reads like the end of a traceback."""
    match = _EXCEPTION.match(text) if "Error: " in text or "Exception: " in text else None
    name = match["type"].rpartition(".")[2] if match and _USUAL_NAME.search(match["type"]) else ""
    return name if name not in ("Error", "Exception") else ""
