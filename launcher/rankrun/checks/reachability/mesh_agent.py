"""An agent's part in the mesh test: it listens where its ranks will, and dials the other agents."""

import asyncio
import contextlib
import errno
import hmac
import socket
import struct
import time
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from rankrun.checks.reachability.addresses import GLOO_INTERFACE, locate
from rankrun.core.sockets import retransmissions
from rankrun.protocol.mesh_messages import Dial, Dialled, OpenMesh, Target
from rankrun.runtimes.setting import NodeContext
from rankrun_preflight.guard import debug
from rankrun_preflight.reachability.mesh import Attempt, MeshEndpoint, Outcome, is_loopback

# One connection of the mesh test, from both ends.
#
# The listener speaks first, so nothing is ever sent to a stranger. The dialler answers, and after an echo
# sends the payload, of which the listener acknowledges each piece with a byte.

_T = TypeVar("_T")
_PIECE, _PIECES = 16 << 10, 64
_ENOUGH_SECONDS = 1.0
_TICK_SECONDS = 0.1
_REDIAL_SECONDS = 0.4
# How much longer a kernel that is set to search for a working packet size needs to find one.
_MTU_SEARCH_SECONDS = 10
_REJECTIONS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EACCES, errno.EPERM)


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, nonce: str) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
        writer.write(_password(nonce, "listener"))
        expected = _password(nonce, "dialler")
        if hmac.compare_digest(await reader.readexactly(len(expected)), expected):
            writer.write(b".")
            for _ in range(_PIECES):
                await reader.readexactly(_PIECE)
                writer.write(b".")


async def dial(source: int, target: Target, nonce: str, patience: float) -> Attempt:
    with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.TimeoutError):
        connection = await _connect(target, patience)
        if not isinstance(connection, socket.socket):
            return Attempt(source, target.position, connection)
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            # What is still queued at the end must not load the link while it is measured again.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            expected = _password(nonce, "listener")
            if await _within(patience, reader.readexactly(len(expected))) == expected:
                began = time.monotonic()
                writer.write(_password(nonce, "dialler"))
                await _within(patience, reader.readexactly(1))
                echo = time.monotonic() - began
                outcome, pace = await _send_payload(reader, writer, connection, patience)
                return Attempt(source, target.position, outcome, pace, echo)
        finally:
            writer.transport.abort()
    return Attempt(source, target.position, "unsure")


async def host_answers(target: Target, patience: float) -> bool:
    """Once the listener has closed, a refusal is the answer."""
    try:
        (await _within(patience, _connect_once(target))).close()
    except (OSError, asyncio.TimeoutError) as error:
        return isinstance(error, ConnectionRefusedError)
    return True


async def _connect(target: Target, patience: float) -> socket.socket | Outcome:
    failure: Outcome = "silent"

    async def insist() -> socket.socket:
        nonlocal failure
        while True:
            try:
                return await _connect_once(target)
            except OSError as error:
                if error.errno not in _REJECTIONS:
                    raise
                failure = "rejected"
            await asyncio.sleep(_REDIAL_SECONDS)

    try:
        return await _within(patience, insist())
    except asyncio.TimeoutError:
        return failure


async def _connect_once(target: Target) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in target.address else socket.AF_INET)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(connection, (target.address, target.port))
    except BaseException:
        connection.close()
        raise
    return connection


async def _send_payload(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, connection: socket.socket, patience: float
) -> tuple[Outcome, float]:
    began, arrived = time.monotonic(), 0
    patience += _MTU_SEARCH_SECONDS * _searches_for_mtu()
    writer.write(bytes(_PIECE * _PIECES))
    while not arrived or (arrived < _PIECES and time.monotonic() - began < _ENOUGH_SECONDS):
        try:
            receipts = await _within(patience, reader.read(_PIECES))
        except asyncio.TimeoutError:
            # The kernel of a busy listener still acknowledges, so nothing would be sent again.
            return "stalled" if not arrived and retransmissions(connection) else "unsure", 0.0
        if not receipts:
            return "unsure", 0.0
        arrived += len(receipts)
    return "ok", (time.monotonic() - began) * (1 << 20) / (arrived * _PIECE)


async def _within(seconds: float, work: Coroutine[Any, Any, _T]) -> _T:
    """Counts ticks, so that time in which this process did not run is not held against the network."""
    task = asyncio.create_task(work)
    try:
        for _ in range(round(seconds / _TICK_SECONDS)):
            if (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                return task.result()
        raise asyncio.TimeoutError
    finally:
        task.cancel()


def _searches_for_mtu() -> bool:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/net/ipv4/tcp_mtu_probing").read_text().strip() != "0"
    return False


def _password(nonce: str, side: str) -> bytes:
    return hmac.digest(nonce.encode(errors="replace"), side.encode(), "sha256")


_MAX_VISITS = 256
_WITNESSES, _WITNESS_SECONDS = 4, 1.5


class MeshAgent:
    """A node that cannot listen at its ranks' address is left out of the test."""

    def __init__(self) -> None:
        self.cures: dict[str, str] = {}
        self._nonce = ""
        self._server: asyncio.Server | None = None
        self._visits: set[asyncio.Task[None]] = set()
        self._witnesses: list[Target] = []

    async def open(self, request: OpenMesh, setting: NodeContext, own_address: str) -> MeshEndpoint:
        """`own_address` is this end of the control connection."""
        self.close()
        self._nonce = request.nonce
        beside_coordinator = not own_address or is_loopback(own_address)
        control_address = request.coordinator_address if beside_coordinator else own_address
        try:
            station = await asyncio.to_thread(locate, setting, control_address)
            if station.address and not station.on_loopback:
                family = socket.AF_INET6 if ":" in station.address else socket.AF_INET
                listener = socket.create_server((station.address, 0), family=family)
                self._server = await asyncio.start_server(self._accept, sock=listener)
                station = replace(station, port=listener.getsockname()[1])
            if station.cured_with:
                self.cures = {GLOO_INTERFACE: station.cured_with}
        except OSError as error:
            debug(f"this node takes no part in the mesh test: {error}")
            return MeshEndpoint()
        debug(f"the mesh test: {station}")
        return station

    async def dial(self, request: Dial) -> Dialled:
        targets = request.targets if self._server else ()
        dials = (dial(request.position, t, self._nonce, request.patience) for t in targets)
        attempts = dict(zip(targets, await asyncio.gather(*dials), strict=True))
        self._witnesses += [
            t for t, attempt in attempts.items() if attempt.outcome == "ok" and not t.coordinates
        ]
        return Dialled(tuple(attempts.values()))

    async def is_cut_off(self) -> bool:
        """Whether the hosts that answered in the test, the coordinator's aside, have all stopped doing so."""
        asked = [host_answers(t, _WITNESS_SECONDS) for t in self._witnesses[:_WITNESSES]]
        return bool(asked) and not any(await asyncio.gather(*asked))

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
        for visit in self._visits:
            visit.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._visits) >= _MAX_VISITS:
            return writer.close()
        # Receipts are single bytes, which must not wait for each other.
        with contextlib.suppress(OSError):
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        visit = asyncio.create_task(answer(reader, writer, self._nonce))
        self._visits.add(visit)
        return visit.add_done_callback(self._visits.discard)
