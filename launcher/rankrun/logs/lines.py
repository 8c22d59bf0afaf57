"""Cuts text into short, clean lines, and passes quickly over the stretches in which nothing goes wrong."""

import json
import re
from collections.abc import Iterable, Iterator

LONGEST = 2000
_READ_WHOLE = 1 << 20  # start-up says who the ranks are
_SAMPLED = 40
# Every message of interest has one of these, or stands within a few lines of one.
_ALARMS = (
    'rror|ERROR|Traceback|File "|xception|ailed|ailure|imed out|imeout|of memory|of Memory|Of Memory|'
    "on memory|stuck|Killed|killed|oom|OOM|signal|WARN|CANCELLED|nranks|HBM|hbm|EXHAUSTED|xhausted|"
    "ast enqueued|heartbeat|Terminating|by peer|exitcode|return code|on fault|Abort|didn't join|Xid|"
    "memory limit|enforce|taking more|remote process|RegisterTask|incarnation|terminated with|core dumped"
).split("|")
_ESCAPES = re.compile(r"(?:\x1b|#033|\^\[)\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b]{0,300}\x07|[\x00\ufeff]")
# One rank's line may be glued to another's, or to a progress bar.
_GLUED = re.compile(r"(?<=[^\s:])(?=\[rank\d{1,7}\]:)")
_JSON_FIELDS = ("log", "textPayload", "message", "msg")


def numbered_lines(blocks: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Each line's number, and its parts: what a terminal would have shown in that place, in turn."""
    number, size, was_alarming = 1, 0, False
    for block in blocks:
        alarming = any(word in block for word in _ALARMS)
        lines = block.split("\n")
        chosen: Iterable[int] = range(len(lines))
        if size > _READ_WHOLE and not (alarming or was_alarming) and len(lines) > 2 * _SAMPLED:
            chosen = (*range(_SAMPLED), *range(len(lines) - _SAMPLED, len(lines)))
        for index in chosen:
            if line := lines[index]:
                for text in _unwrapped(line) if line[0] == "{" else (line,):
                    yield number + index, _parts(text)
        number += len(lines) - 1
        size += len(block)
        was_alarming = alarming


def _unwrapped(line: str) -> list[str]:
    """Docker and cloud consoles keep each line in a JSON object."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return [line]
    texts = [text for name in _JSON_FIELDS if isinstance(text := record.get(name), str)]
    return texts[0].split("\n") if texts else [line]


def _parts(line: str) -> list[str]:
    if not line.isprintable() or "033[" in line or "^[[" in line:
        line = _ESCAPES.sub("", line).replace("\xa0", " ")
    parts = line.rstrip().split("\r")
    if line.find("[rank", 1) > 0:
        parts = [piece for part in parts for piece in _GLUED.split(part)]
    return parts if len(line) <= LONGEST else [piece for part in parts for piece in _windows(part)]


def _windows(text: str) -> list[str]:
    """Overlapping pieces, so that no pattern ever runs over a long text."""
    if len(text) <= LONGEST:
        return [text]
    pieces = (text[start : start + LONGEST] for start in range(3 * LONGEST // 4, len(text), 3 * LONGEST // 4))
    return [text[:LONGEST], *(piece for piece in pieces if any(word in piece for word in _ALARMS))]
