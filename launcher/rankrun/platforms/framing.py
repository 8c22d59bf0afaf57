"""The wire format of a transport's standard streams, which carry messages and the ranks' output.

A transport copies its input to all its nodes and merges their output. srun keeps a line whole only up to
1 KiB, and a login shell adds lines of its own. So everything is cut into frames, each one short line:

    @rankrun1 NODE STREAM BASE64

This format must not change, or two versions of rankrun could not tell each other that they differ.
"""

import base64
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from rankrun.core.codec import decode, to_json
from rankrun_preflight.findings import Finding

_MARK = b"@rankrun1 "
_CHUNK_BYTES = 720
MAX_MESSAGE_BYTES = 16 << 20
# The streams. A long message is any number of _MESSAGE_PART frames, and then one MESSAGE frame.
STDOUT, STDERR, MESSAGE, _MESSAGE_PART = "o", "e", "m", "+"
# The node rank in a frame that the driver or a transport sends.
NO_NODE = -1


# Frames


def output_frames(node: int, stream: str, data: bytes, continues: bool = False) -> list[bytes]:
    """Encodes output. A stream's letter is in upper case if more output follows at once."""
    *first, last = _chunks(data)
    return [
        *(_frame(node, stream.upper(), chunk) for chunk in first),
        _frame(node, stream.upper() if continues else stream, last),
    ]


def message_frames(node: int, kind: str, **fields: Any) -> list[bytes]:
    """Encodes one JSON object. The rest of rankrun sends these through `Message.encode`."""
    *first, last = _chunks(to_json({"kind": kind, **fields}).encode())
    return [*(_frame(node, _MESSAGE_PART, chunk) for chunk in first), _frame(node, MESSAGE, last)]


def _chunks(data: bytes) -> list[bytes]:
    return [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]


def _frame(node: int, stream: str, chunk: bytes) -> bytes:
    return b"%s%d %s %s\n" % (_MARK, node, stream.encode(), base64.b64encode(chunk))


@dataclass(frozen=True)
class Received:
    """A piece of output, a whole message, or, with an empty `stream`, a line that is not a frame."""

    node: int
    stream: str
    data: bytes
    continues: bool = False


class Reader:
    """Decodes frames from bytes that arrive in pieces of any size."""

    def __init__(self) -> None:
        self._unread = b""
        self._parts: dict[int, bytearray] = {}

    def feed(self, data: bytes) -> Iterator[Received]:
        *lines, unread = (self._unread + data).split(b"\n")
        self._unread = unread[-MAX_MESSAGE_BYTES:]
        for line in lines:
            noise, mark, frame = line.partition(_MARK)
            if noise.strip():
                yield Received(NO_NODE, "", noise)
            if mark and (received := self._parse(frame)):
                yield received

    def _parse(self, frame: bytes) -> Received | None:
        try:
            number, stream, text = frame.split()
            data = base64.b64decode(text, validate=True)
            received = Received(int(number), stream.decode().lower(), data, stream.isupper())
        except ValueError:  # the sender died in the middle of the frame
            return None
        if received.stream not in (MESSAGE, _MESSAGE_PART):
            return received
        parts = self._parts.setdefault(received.node, bytearray())
        if len(parts) < MAX_MESSAGE_BYTES:
            parts += received.data
        if received.stream == _MESSAGE_PART:
            return None
        return Received(received.node, MESSAGE, bytes(self._parts.pop(received.node)))


# Messages. The two that a transport may send itself are here, and the rest are in `driver.protocol`.

_MESSAGE_TYPES: dict[str, type["Message"]] = {}


@dataclass(frozen=True)
class Message:
    """The base of the messages between a driver and its nodes. `kind` is a subclass's name on the wire."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        _MESSAGE_TYPES[kind] = cls

    def encode(self, node: int = NO_NODE) -> bytes:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return b"".join(message_frames(node, self.kind, **fields))


def decode_message(data: bytes) -> Message | None:
    """Returns None for a kind that only another version of rankrun has. Raises ValueError if malformed."""
    fields = json.loads(data)
    if not isinstance(fields, dict):
        raise ValueError("a message must be a JSON object")
    message_type = _MESSAGE_TYPES.get(str(fields.pop("kind", "")))
    return decode(message_type, fields) if message_type else None


@dataclass(frozen=True)
class Refused(Message, kind="refusal"):
    """The node, or the platform as a whole, cannot run this job."""

    finding: Finding


@dataclass(frozen=True)
class Gone(Message, kind="gone"):
    """The node's launcher has exited, or can no longer be reached."""

    last_output: str = ""
