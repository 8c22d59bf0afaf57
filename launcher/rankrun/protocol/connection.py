"""A control connection, which carries length-prefixed JSON messages of limited size."""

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
from rankrun.protocol.messages import HANDSHAKE_NAMES, Message

MAX_MESSAGE_BYTES = 16 << 20
# With its headers, a packet of this size fits the minimum MTU of IPv6.
_PACKET_BYTES = 1180

_NAMES = {kind: HANDSHAKE_NAMES.get(kind, kind.__name__) for kind in typing.get_args(Message)}
_KINDS: dict[str, type[Message]] = {name: kind for kind, name in _NAMES.items()}
_M = TypeVar("_M", bound=Message)


class _SmallPacketWriter:
    """Sends small packets only, so that a report gets through a network that drops large ones.

    TCP_MAXSEG is not enough, since a virtual interface passes a run of segments on as one packet. Linux never
    merges data across MSG_EOR. The writer owns `connection`, which must be non-blocking.
    """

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
        """Closes the connection once the pending data has been sent."""
        if not self._closing:
            self._closing = True
            self._flush()

    def _flush(self) -> None:
        try:
            while self._pending:
                sent = self.connection.send(
                    self._pending[:_PACKET_BYTES], socket.MSG_EOR | socket.MSG_NOSIGNAL
                )
                del self._pending[:sent]
        except BlockingIOError:
            self._loop.add_writer(self.connection, self._flush)
            return
        except OSError:  # the reader will report that the connection is closed
            self._pending.clear()
        self._loop.remove_writer(self.connection)
        if self._closing:
            self.connection.close()


class ControlConnectionError(Exception):
    """The peer has gone, or does not speak the protocol."""


class Connection:
    """One end of a control connection.

    The addresses are empty if both ends are in one process. It `leaves_host` if the peer seems to be on
    another host.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        connection = writer.get_extra_info("socket")
        self.own_address, self.peer_address, self.leaves_host = "", "", False
        self._small_writer: _SmallPacketWriter | None = None
        self._went_silent = False
        if connection.family != socket.AF_UNIX:
            sockets.keep_alive(connection)
            with contextlib.suppress(OSError):
                own, peer = _unmapped(connection.getsockname()[0]), _unmapped(connection.getpeername()[0])
                self.own_address, self.peer_address = str(own), str(peer)
                self.leaves_host = own != peer and not peer.is_loopback
                if sys.platform == "linux" and self.leaves_host:
                    # Small packets would otherwise wait for each other's acknowledgement.
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._small_writer = _SmallPacketWriter(connection.dup())

    @property
    def silent(self) -> bool:
        """Whether the peer has stopped answering, even if the kernel has not given up on it yet."""
        return self._went_silent or bool(
            self._small_writer and sockets.is_going_silent(self._small_writer.connection)
        )

    @classmethod
    async def pair(cls) -> tuple["Connection", "Connection"]:
        """Two connected ends, for a coordinator and the agent in its own process."""
        one, other = [cls(*await asyncio.open_unix_connection(sock=end)) for end in socket.socketpair()]
        return one, other

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        if not self._writer.is_closing():
            (self._small_writer or self._writer).write(data)

    async def receive(self, limit: int = MAX_MESSAGE_BYTES) -> Message:
        try:
            size = int.from_bytes(await self._reader.readexactly(4), "big")
            if size > limit:
                raise ControlConnectionError("it sent a message past the size limit")
            body = await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, OSError) as error:
            # If the peer times out first it resets the connection, which also counts as silence.
            self._went_silent = self.silent or not isinstance(error, EOFError | ConnectionError)
            reason = (
                f"it gave no answer for {sockets.host_timeout()} s"
                if self.silent
                else "its connection closed"
            )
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
        """Makes `receive` fail with this reason."""
        self._reader.set_exception(ControlConnectionError(reason))

    def close(self) -> None:
        self._writer.close()
        if self._small_writer:
            self._small_writer.close()


def encode(message: Message) -> bytes:
    body = to_json({"kind": _NAMES[type(message)], "body": message}).encode()
    return len(body).to_bytes(4, "big") + body


def parse(body: bytes) -> Message:
    try:
        document = json.loads(body)
        return decode(_KINDS[document["kind"]], document["body"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ControlConnectionError("it sent a malformed message") from error


def _unmapped(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Turns an IPv4-mapped address, which a dual-stack listener reports, back into IPv4."""
    parsed = ipaddress.ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed
