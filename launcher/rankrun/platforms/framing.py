"""The lines that pass through a carrier.

A carrier copies its input to all its nodes and merges their output. srun keeps a line whole only up to
1 KiB, and a login shell adds lines of its own, so each frame is one short, marked line.
"""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rankrun.core.interpreter import argv_for

_MARK = b"@rankrun1 "
_CHUNK_BYTES = 720
MAX_MESSAGE_BYTES = 16 << 20
STDOUT, STDERR, MESSAGE, _MORE = "o", "e", "m", "+"
# Stands in the place of a node rank, for the driver and for a carrier.
NOBODY = -1


def launcher_argv(python: str, node: int | None) -> list[str]:
    """What a carrier runs on a node. Without a number, the node takes its SLURM task's."""
    return argv_for(python, "rankrun.cli.remote_node", *([] if node is None else [str(node)]))


def output_frames(node: int, stream: str, data: bytes, goes_on: bool = False) -> list[bytes]:
    """A stream's letter in upper case says that more follows at once."""
    *first, last = _chunks(data)
    return [
        *(_frame(node, stream.upper(), chunk) for chunk in first),
        _frame(node, stream.upper() if goes_on else stream, last),
    ]


def message_frames(node: int, kind: str, **fields: Any) -> list[bytes]:
    *first, last = _chunks(json.dumps({"kind": kind, **fields}).encode())
    return [*(_frame(node, _MORE, chunk) for chunk in first), _frame(node, MESSAGE, last)]


@dataclass(frozen=True)
class Received:
    """Output, a whole message, or with no `stream`, a line that is not ours."""

    node: int
    stream: str
    data: bytes
    goes_on: bool = False


class Reader:
    def __init__(self) -> None:
        self._unread = b""
        self._parts: dict[int, bytearray] = {}

    def feed(self, data: bytes) -> Iterator[Received]:
        *lines, unread = (self._unread + data).split(b"\n")
        self._unread = unread[-MAX_MESSAGE_BYTES:]
        for line in lines:
            noise, mark, frame = line.partition(_MARK)
            if noise.strip():
                yield Received(NOBODY, "", noise)
            if mark and (received := self._take(frame)):
                yield received

    def _take(self, frame: bytes) -> Received | None:
        try:
            number, stream, text = frame.split()
            data = base64.b64decode(text, validate=True)
            received = Received(int(number), stream.decode().lower(), data, stream.isupper())
        except ValueError:  # its sender died in the middle
            return None
        if received.stream not in (MESSAGE, _MORE):
            return received
        parts = self._parts.setdefault(received.node, bytearray())
        if len(parts) < MAX_MESSAGE_BYTES:
            parts += received.data
        if received.stream == _MORE:
            return None
        return Received(received.node, MESSAGE, bytes(self._parts.pop(received.node)))


def _chunks(data: bytes) -> list[bytes]:
    return [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]


def _frame(node: int, stream: str, chunk: bytes) -> bytes:
    return b"%s%d %s %s\n" % (_MARK, node, stream.encode(), base64.b64encode(chunk))
