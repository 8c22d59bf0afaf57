"""One control connection: length-prefixed JSON messages, within a size limit."""

import asyncio
import contextlib
import ipaddress
import json
import socket
import sys
import typing
from typing import TypeVar

from rankrun.core import sockets
from rankrun.core.codec import decode, to_json
from rankrun.protocol.messages import Message

# Sends in small packets only, so that a verdict gets through a network that drops large ones.
#
# TCP_MAXSEG is not enough, since a virtual interface passes a run of segments on as one packet.

# With its headers it fits the least MTU of IPv6.
_PIECE = 1180


class Outbox:
    """It owns `connection`, which must not block. Linux never merges across MSG_EOR."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._loop = asyncio.get_running_loop()
        self._pending = bytearray()
        self._closing = False

    def write(self, data: bytes) -> None:
        if not self._closing:
            self._pending += data
            self._flush()

    def close(self) -> None:
        """What is pending is still sent."""
        if not self._closing:
            self._closing = True
            self._flush()

    def _flush(self) -> None:
        try:
            while self._pending:
                sent = self.connection.send(self._pending[:_PIECE], socket.MSG_EOR | socket.MSG_NOSIGNAL)
                del self._pending[:sent]
        except BlockingIOError:
            self._loop.add_writer(self.connection, self._flush)
            return
        except OSError:  # the reader finds the connection closed
            self._pending.clear()
        self._loop.remove_writer(self.connection)
        if self._closing:
            self.connection.close()


MAX_MESSAGE_BYTES = 16 << 20
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in typing.get_args(Message)}
_M = TypeVar("_M", bound=Message)


class ControlConnectionError(Exception):
    """The peer has gone, or does not speak the protocol."""


class Connection:
    """`own_address` is empty within a process. It `leaves_host` if the peer seems to be on another."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        connection = writer.get_extra_info("socket")
        self.own_address, self.peer_address, self.leaves_host = "", "", False
        self._outbox: Outbox | None = None
        self._went_silent = False
        if connection.family != socket.AF_UNIX:
            sockets.keep_alive(connection)
            with contextlib.suppress(OSError):
                own, peer = _plain(connection.getsockname()[0]), _plain(connection.getpeername()[0])
                self.own_address, self.peer_address = str(own), str(peer)
                self.leaves_host = own != peer and not peer.is_loopback
                if sys.platform == "linux" and self.leaves_host:
                    # Small pieces would otherwise wait for each other's acknowledgement.
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._outbox = Outbox(connection.dup())

    @property
    def silent(self) -> bool:
        """Whether the peer has stopped answering, even if the kernel has not given up on it yet."""
        return self._went_silent or bool(self._outbox and sockets.is_fading(self._outbox.connection))

    @classmethod
    async def pair(cls) -> tuple["Connection", "Connection"]:
        one, other = [cls(*await asyncio.open_unix_connection(sock=end)) for end in socket.socketpair()]
        return one, other

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        if not self._writer.is_closing():
            (self._outbox or self._writer).write(data)

    async def receive(self, limit: int = MAX_MESSAGE_BYTES) -> Message:
        try:
            size = int.from_bytes(await self._reader.readexactly(4), "big")
            if size > limit:
                raise ControlConnectionError("it sent a message past the size limit")
            body = await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, OSError) as error:
            # A peer that gives up on us first resets the connection, which is silence all the same.
            self._went_silent = self.silent or not isinstance(error, EOFError | ConnectionError)
            reason = f"it gave no answer for {sockets.limit()} s" if self.silent else "its connection closed"
            raise ControlConnectionError(reason) from error
        return parse(body)

    async def expect(self, kind: type[_M], timeout: float, limit: int = MAX_MESSAGE_BYTES) -> _M:
        try:
            message = await asyncio.wait_for(self.receive(limit), timeout)
        except asyncio.TimeoutError as error:
            raise ControlConnectionError(f"it said nothing for {timeout:.0f} s") from error
        if not isinstance(message, kind):
            raise ControlConnectionError("it sent an unexpected message")
        return message

    def give_up(self, reason: str) -> None:
        """Makes `receive` fail."""
        self._reader.set_exception(ControlConnectionError(reason))

    def close(self) -> None:
        self._writer.close()
        if self._outbox:
            self._outbox.close()


def encode(message: Message) -> bytes:
    body = to_json({"kind": type(message).__name__, "body": message}).encode()
    return len(body).to_bytes(4, "big") + body


def parse(body: bytes) -> Message:
    try:
        document = json.loads(body)
        return decode(_KINDS[document["kind"]], document["body"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ControlConnectionError("it sent a malformed message") from error


def _plain(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """A listener for both families sees IPv4 addresses in IPv6 form."""
    parsed = ipaddress.ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed
