"""One control connection: length-prefixed JSON messages, within a size limit."""

import asyncio
import contextlib
import dataclasses
import json
import socket
import typing
from typing import TypeVar

from rankrun.control.codec import decode
from rankrun.control.messages import Message

MAX_MESSAGE_BYTES = 16 << 20
# The kernel finds a dead peer. Heartbeats of our own would mistake a busy or suspended launcher for one.
SILENCE_SECONDS = 60
_KEEPALIVE_SECONDS = 5
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in typing.get_args(Message)}
_M = TypeVar("_M", bound=Message)


class LinkError(Exception):
    """The peer has gone, or does not speak the protocol."""


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        connection = writer.get_extra_info("socket")
        if connection.family != socket.AF_UNIX:
            _keep_alive(connection)

    @classmethod
    async def pair(cls) -> tuple["Link", "Link"]:
        one, other = [cls(*await asyncio.open_unix_connection(sock=end)) for end in socket.socketpair()]
        return one, other

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def receive(self, limit: int = MAX_MESSAGE_BYTES) -> Message:
        try:
            size = int.from_bytes(await self._reader.readexactly(4), "big")
            if size > limit:
                raise LinkError("it sent a message past the size limit")
            body = await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            raise LinkError("its connection closed") from error
        except OSError as error:
            raise LinkError(f"it gave no answer for {SILENCE_SECONDS} s") from error
        try:
            document = json.loads(body)
            return decode(_KINDS[document["kind"]], document["body"])
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise LinkError("it sent a malformed message") from error

    async def expect(self, kind: type[_M], timeout: float, limit: int = MAX_MESSAGE_BYTES) -> _M:
        try:
            message = await asyncio.wait_for(self.receive(limit), timeout)
        except asyncio.TimeoutError as error:
            raise LinkError(f"it said nothing for {timeout:.0f} s") from error
        if not isinstance(message, kind):
            raise LinkError("it sent an unexpected message")
        return message

    def close(self) -> None:
        self._writer.close()


def encode(message: Message) -> bytes:
    body = json.dumps({"kind": type(message).__name__, "body": dataclasses.asdict(message)}).encode()
    return len(body).to_bytes(4, "big") + body


def _keep_alive(connection: socket.socket) -> None:
    options = {
        "TCP_KEEPIDLE": _KEEPALIVE_SECONDS,
        "TCP_KEEPINTVL": _KEEPALIVE_SECONDS,
        "TCP_KEEPCNT": SILENCE_SECONDS // _KEEPALIVE_SECONDS,
        "TCP_USER_TIMEOUT": SILENCE_SECONDS * 1000,
    }
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in options.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
