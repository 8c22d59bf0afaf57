"""The messages that are recognised. The first that matches a line decides what the line is.

Lines are short by the time they get here, and repeats are bounded, so no pattern can run for long.
"""

import re

from rankrun.logs.signs import c10d, launchers, memory, nccl, xla
from rankrun.logs.signs.sign import Sign, sign

_HARMLESS = sign(
    "harmless",
    "hint",
    "not a failure|nccl info|ccom info|waiting in store based|will retry|mapping failed",
    r"indicates that this is not a failure",
    r"(?:NCCL|CCOM) INFO(?!.*(?:\[rank|Watchdog))",
    r"Waiting in store based barrier",
    r"\[c10d\b.*will retry",
    r"memory mapping failed with OOM",
)
SIGNS = (_HARMLESS, *memory.SIGNS, *nccl.SIGNS, *xla.SIGNS, *c10d.SIGNS, *launchers.SIGNS)
_WORDS = tuple({word for entry in SIGNS for word in entry.words})
# Most lines have none of these, and every word has one.
_STEMS = tuple(word for word in _WORDS if not any(other in word for other in _WORDS if other != word))


def recognise(text: str) -> tuple[Sign, re.Match[str]] | None:
    lower = text.lower()
    if not any(map(lower.__contains__, _STEMS)):
        return None
    present = set(filter(lower.__contains__, _WORDS))
    for entry in SIGNS:
        if not present.isdisjoint(entry.words) and (match := entry.pattern.search(text)):
            return entry, match
    return None
