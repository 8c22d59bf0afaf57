"""The mesh test of the reachability check: agents connect to each other as their ranks will.

Each agent listens on a random port, at the address that the framework would choose. The coordinator pairs
the hosts up, round by round. If that address would be loopback, the ranks are given a working interface.
"""

import asyncio
import contextlib
import errno
import hashlib
import hmac
import ipaddress
import os
import socket
import struct
import time
from collections import Counter
from collections.abc import Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rankrun.checks.base import AgentContext, CoordinatorContext
from rankrun.core.sockets import retransmissions
from rankrun.protocol.messages import Done, Notice
from rankrun.protocol.pool import Member
from rankrun.runtimes.base import NodeContext
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import debug
from rankrun_preflight.ranksets import name_hosts
from rankrun_preflight.reachability import (
    MAX_PARTNERS,
    Interface,
    MeshAttempt,
    MeshEndpoint,
    MeshFault,
    MeshHost,
    MeshOutcome,
    Pair,
    Transport,
    address_of,
    first_pairs,
    hostname_address,
    is_loopback,
    loopback_faults,
    nccl_candidates,
    network_faults,
    read_interfaces,
    second_pairs,
    slow_links,
    slow_pairs,
    working_pairs,
)

_T = TypeVar("_T")
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class OpenMesh:
    """Has an agent listen. The reply is its `MeshEndpoint`."""

    nonce: str
    coordinator_address: str  # where the other hosts reached the coordinator


@dataclass(frozen=True)
class Target:
    """A listener to connect to. `index` identifies it in the results."""

    index: int
    address: str
    port: int
    is_coordinator: bool

    def __post_init__(self) -> None:
        if ipaddress.ip_address(self.address).is_loopback or not 0 < self.port < 1 << 16:
            raise ValueError("not another host's address")


@dataclass(frozen=True)
class Dial:
    """Has the agent with this `index` connect to the targets. The reply is `Dialled`."""

    index: int
    targets: tuple[Target, ...]
    timeout: float  # for how long a connection may make no progress

    def __post_init__(self) -> None:
        if len(self.targets) > MAX_PARTNERS:
            raise ValueError("too many targets")


@dataclass(frozen=True)
class Dialled:
    attempts: tuple[MeshAttempt, ...]


@dataclass(frozen=True)
class CloseMesh:
    """The reply is `Done`."""


MeshRequest = OpenMesh | Dial | CloseMesh

# The coordinator's side.

# TCP resends a lost SYN after 1 and 3 s, so the two rounds together outlast an outage of 5 s.
_FIRST_TIMEOUT, _SECOND_TIMEOUT = 2.2, 3.2
_REMEASUREMENTS = 3


@dataclass(frozen=True)
class MeshResult:
    """What the mesh test found. It is `complete` if every host took part and every pair worked."""

    faults: tuple[MeshFault, ...] = ()
    warnings: tuple[Finding, ...] = ()
    transport: Transport = "unknown"
    complete: bool = False


async def coordinate(job: CoordinatorContext) -> MeshResult:
    """Runs the test. At least one member must have connected from another host."""
    reached_at = Counter(member.link.own_address for member in job.members if member.link.leaves_host)
    replies = await job.ask_all(OpenMesh(os.urandom(16).hex(), reached_at.most_common(1)[0][0]), MeshEndpoint)
    endpoints = {member: replies[member] for member in job.members}
    if job.occasion != "restart":
        _announce_overrides(job, endpoints)
    result = await _test_pairs(job, endpoints)
    for member in job.positions:
        member.passed_mesh_test = not result.faults
    await job.ask_all(CloseMesh(), Done)
    return result


def _announce_overrides(job: CoordinatorContext, endpoints: Mapping[Member, MeshEndpoint]) -> None:
    if interfaces := {
        member.node.host: e.interface_override for member, e in endpoints.items() if e.interface_override
    }:
        names = " or ".join(sorted(set(interfaces.values()))[:3])
        cause = f"the hostname resolves to loopback on {name_hosts(interfaces)}"
        job.pool.broadcast(Notice(f"{cause}, so the ranks there get {_GLOO_INTERFACE}={names}"))


async def _test_pairs(job: CoordinatorContext, endpoints: Mapping[Member, MeshEndpoint]) -> MeshResult:
    if len({endpoint.network for endpoint in endpoints.values() if endpoint.network}) < 2:
        return MeshResult()
    all_hosts = _group_by_address(endpoints)
    faults = loopback_faults(list(all_hosts.values()))
    members = [member for member in all_hosts if endpoints[member].port]
    hosts = [all_hosts[member] for member in members]
    coordinators = {endpoint.network for member, endpoint in endpoints.items() if member.info.is_coordinator}
    targets = [
        Target(index, endpoint.address, endpoint.port, endpoint.network in coordinators)
        for index, endpoint in enumerate(endpoints[member] for member in members)
    ]

    async def run_round(pairs: Collection[Pair], timeout: float) -> list[MeshAttempt]:
        by_source: dict[int, list[Target]] = {}
        for source, target in sorted(pairs):
            by_source.setdefault(source, []).append(targets[target])
        requests = {members[source]: Dial(source, tuple(own), timeout) for source, own in by_source.items()}
        asked, replies = set(pairs), await job.ask(requests, Dialled)
        return [attempt for reply in replies.values() for attempt in reply.attempts if attempt.pair in asked]

    first = set(first_pairs(len(hosts)))
    attempts = await run_round(first, _FIRST_TIMEOUT)
    attempts += await run_round(second_pairs(attempts), _SECOND_TIMEOUT)
    faults += network_faults(hosts, attempts)
    warnings: tuple[Finding, ...] = ()
    if not faults and job.occasion != "restart":
        for _ in range(_REMEASUREMENTS):
            # Only pairs of the first round, so that no host gets more partners than it had there.
            attempts += await run_round(slow_pairs(attempts).keys() & first, _FIRST_TIMEOUT)
        warnings = tuple(slow_links(hosts, [attempt for attempt in attempts if attempt.pair in first]))
    return MeshResult(
        tuple(faults),
        warnings,
        transport=next(endpoint.transport for endpoint in endpoints.values() if endpoint.network),
        complete=len(hosts) == len(all_hosts) and first <= working_pairs(attempts),
    )


def _group_by_address(endpoints: Mapping[Member, MeshEndpoint]) -> dict[Member, MeshHost]:
    """Nodes that share an address are tested once, through the first of them."""
    groups: dict[tuple[str, str], list[Member]] = {}
    for member, endpoint in endpoints.items():
        groups.setdefault((endpoint.network, endpoint.address), []).append(member)
    return {
        group[0]: MeshHost(endpoints[group[0]], tuple(m.node for m in group)) for group in groups.values()
    }


# The agent's side.

_MAX_CONNECTIONS = 256
_PEERS_RETRIED, _PEER_RETRY_SECONDS = 4, 1.5


class MeshAgent:
    """Listens for other agents and dials them. A node that cannot listen is left out of the test."""

    def __init__(self) -> None:
        self._nonce = ""
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()
        self._reached_peers: list[Target] = []

    async def answer(self, request: MeshRequest, node: AgentContext) -> object:
        match request:
            case OpenMesh():
                node.is_cut_off = self._is_cut_off
                return await self._listen(request, node)
            case Dial():
                return await self._dial_all(request)
            case CloseMesh():
                self.close()
                return Done()

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
        for connection in self._connections:
            connection.cancel()

    async def _listen(self, request: OpenMesh, node: AgentContext) -> MeshEndpoint:
        self.close()
        self._nonce = request.nonce
        control_address = node.link.own_address
        if not control_address or is_loopback(control_address):  # this is the coordinator's host
            control_address = request.coordinator_address
        try:
            endpoint = await asyncio.to_thread(_choose_endpoint, node.facts.context, control_address)
            if endpoint.address and not endpoint.on_loopback:
                listener = socket.create_server((endpoint.address, 0), family=_family(endpoint.address))
                self._server = await asyncio.start_server(self._accept, sock=listener)
                endpoint = replace(endpoint, port=listener.getsockname()[1])
        except OSError as error:
            debug(f"this node takes no part in the mesh test: {error}")
            return MeshEndpoint()
        if endpoint.interface_override:
            node.env_overrides[_GLOO_INTERFACE] = endpoint.interface_override
        debug(f"the mesh test: {endpoint}")
        return endpoint

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= _MAX_CONNECTIONS:
            writer.close()
            return
        # The acknowledgements are single bytes, which must not wait for each other.
        with contextlib.suppress(OSError):
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = asyncio.create_task(serve(reader, writer, self._nonce))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _dial_all(self, request: Dial) -> Dialled:
        targets = request.targets if self._server else ()
        dials = (dial(request.index, target, self._nonce, request.timeout) for target in targets)
        attempts = dict(zip(targets, await asyncio.gather(*dials), strict=True))
        for target, attempt in attempts.items():
            if attempt.outcome == "ok" and not target.is_coordinator:
                self._reached_peers.append(target)
        return Dialled(tuple(attempts.values()))

    async def _is_cut_off(self) -> bool:
        """Whether the peers that the test reached, apart from the coordinator, have all stopped answering."""
        tries = [_host_answers(peer, _PEER_RETRY_SECONDS) for peer in self._reached_peers[:_PEERS_RETRIED]]
        return bool(tries) and not any(await asyncio.gather(*tries))


# The address that this node's ranks will listen on.

_NCCL_OVERRIDES = ("NCCL_COMM_ID", "NCCL_CONF_FILE", "NCCL_OOB_NET_ENABLE")
_NCCL_FILES = ("/etc/nccl.conf", "~/.nccl.conf")


def _choose_endpoint(context: NodeContext, control_address: str) -> MeshEndpoint:
    """The endpoint, still without a port. `control_address` counts only if it is one of this host's."""
    interfaces, transport = read_interfaces(), context.framework.collective_library(context)
    control = next((i for i in interfaces if i.address == control_address), Interface("", ""))
    endpoint = MeshEndpoint(_network_id(), transport=transport)
    # Even in an NCCL job, torch libraries create gloo process groups.
    if context.framework.uses_process_groups or transport == "gloo":
        endpoint = _for_gloo(endpoint, context, interfaces, control.name)
    if transport == "nccl":
        endpoint = _for_nccl(endpoint, context, interfaces)
    elif transport == "unknown":
        caveat = "the job may use another address, or other ports"
        endpoint = replace(endpoint, address=control.address, origin="the control connection", caveat=caveat)
    if ":" in endpoint.address and ipaddress.ip_address(endpoint.address).is_link_local:
        return replace(endpoint, address="")  # a peer could not tell which of its interfaces leads there
    return replace(endpoint, proven=endpoint.address == control.address)


def _for_gloo(
    endpoint: MeshEndpoint, context: NodeContext, interfaces: Sequence[Interface], working: str
) -> MeshEndpoint:
    """`working` names the interface of the control connection, which can replace loopback."""
    is_torch = context.framework.uses_process_groups
    if is_torch and len(chosen := context.environ.get(_GLOO_INTERFACE, "")) > 1:
        address = address_of(chosen.split(",")[0], interfaces)
        return replace(endpoint, address=address, origin=f"{_GLOO_INTERFACE}={chosen}")
    # torch falls back to loopback if the hostname does not resolve.
    address = hostname_address() or ("127.0.0.1" if is_torch else "")
    # A script may set the variable only if it is unset, and our value would then overrule the script's.
    may_override = is_torch and is_loopback(address) and "sets-network" not in context.traits
    if may_override and (better := address_of(working, interfaces)) and not is_loopback(better):
        return replace(
            endpoint, address=better, origin=f"{_GLOO_INTERFACE}={working}", interface_override=working
        )
    return replace(endpoint, address=address, origin="its hostname")


def _for_nccl(endpoint: MeshEndpoint, context: NodeContext, interfaces: Sequence[Interface]) -> MeshEndpoint:
    if not (candidates := nccl_candidates(context.environ, interfaces)):
        return replace(endpoint, address="")
    is_configured = any(map(context.environ.get, _NCCL_OVERRIDES)) or any(
        os.path.exists(os.path.expanduser(path)) for path in _NCCL_FILES
    )
    caveat = "NCCL may choose another interface" if is_configured or len(candidates) > 1 else ""
    origin = f"NCCL's choice of {candidates[0].name}"
    return replace(endpoint, address=candidates[0].address, origin=origin, caveat=caveat)


def _network_id() -> str:
    """An id shared by processes with the same loopback, whatever their containers call the host."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError):
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]


# One connection. The listener sends its password first, so nothing is ever sent to another service. The
# dialler answers with its own, waits for one byte, and sends the payload. The listener acknowledges each
# chunk with one byte.

_CHUNK_BYTES, _CHUNKS = 16 << 10, 64
_MEASURE_SECONDS = 1.0
_TICK_SECONDS = 0.1
_REDIAL_SECONDS = 0.4
# The extra time that a kernel with tcp_mtu_probing needs to find a packet size that gets through.
_MTU_PROBING_SECONDS = 10
_REJECTIONS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EACCES, errno.EPERM)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, nonce: str) -> None:
    """The listener's end. Errors are ignored here: the dialler reports them, and may hang up early."""
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
        writer.write(_password(nonce, "listener"))
        expected = _password(nonce, "dialler")
        if hmac.compare_digest(await reader.readexactly(len(expected)), expected):
            writer.write(b".")
            for _ in range(_CHUNKS):
                await reader.readexactly(_CHUNK_BYTES)
                writer.write(b".")


async def dial(source: int, target: Target, nonce: str, timeout: float) -> MeshAttempt:
    """The dialler's end. The outcome is "unsure" if a failure says nothing about the network."""
    try:
        connection = await _connect(target, timeout)
        if not isinstance(connection, socket.socket):
            return MeshAttempt(source, target.index, connection)
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            # Data that is still queued at the end must not load the link while it is measured again.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            expected = _password(nonce, "listener")
            if await _within(timeout, reader.readexactly(len(expected))) == expected:
                began = time.monotonic()
                writer.write(_password(nonce, "dialler"))
                await _within(timeout, reader.readexactly(1))
                round_trip = time.monotonic() - began
                outcome, seconds_per_mib = await _send_payload(reader, writer, connection, timeout)
                return MeshAttempt(source, target.index, outcome, seconds_per_mib, round_trip)
        finally:
            writer.transport.abort()
    except (OSError, asyncio.IncompleteReadError, asyncio.TimeoutError) as error:
        debug(f"the mesh test's connection to {target.address} was inconclusive: {error!r}")
    return MeshAttempt(source, target.index, "unsure")


async def _host_answers(target: Target, timeout: float) -> bool:
    """Whether the host is up. Its listener has closed by now, so a refused connection counts too."""
    try:
        (await _within(timeout, _connect_once(target))).close()
    except (OSError, asyncio.TimeoutError) as error:
        return isinstance(error, ConnectionRefusedError)
    return True


async def _connect(target: Target, timeout: float) -> socket.socket | MeshOutcome:
    failure: MeshOutcome = "silent"

    async def keep_trying() -> socket.socket:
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
        return await _within(timeout, keep_trying())
    except asyncio.TimeoutError:
        return failure


async def _connect_once(target: Target) -> socket.socket:
    connection = socket.socket(_family(target.address))
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(connection, (target.address, target.port))
    except BaseException:
        connection.close()
        raise
    return connection


async def _send_payload(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, connection: socket.socket, timeout: float
) -> tuple[MeshOutcome, float]:
    """Returns the outcome, and the seconds that a MiB took."""
    began, acknowledged = time.monotonic(), 0
    if _kernel_probes_mtu():
        timeout += _MTU_PROBING_SECONDS
    writer.write(bytes(_CHUNK_BYTES * _CHUNKS))
    while not acknowledged or (acknowledged < _CHUNKS and time.monotonic() - began < _MEASURE_SECONDS):
        try:
            acks = await _within(timeout, reader.read(_CHUNKS))
        except asyncio.TimeoutError:
            # If the listener were only busy, its kernel would still ACK, and nothing would be retransmitted.
            is_stalled = not acknowledged and retransmissions(connection) > 0
            return "stalled" if is_stalled else "unsure", 0.0
        if not acks:
            return "unsure", 0.0
        acknowledged += len(acks)
    return "ok", (time.monotonic() - began) * (1 << 20) / (acknowledged * _CHUNK_BYTES)


async def _within(seconds: float, work: Coroutine[Any, Any, _T]) -> _T:
    """A timeout that counts ticks, so that the network is not blamed for time this process did not run."""
    task = asyncio.create_task(work)
    try:
        for _ in range(round(seconds / _TICK_SECONDS)):
            done, _pending = await asyncio.wait([task], timeout=_TICK_SECONDS)
            if done:
                return task.result()
        raise asyncio.TimeoutError
    finally:
        task.cancel()


def _kernel_probes_mtu() -> bool:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/net/ipv4/tcp_mtu_probing").read_text().strip() != "0"
    return False


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _password(nonce: str, side: str) -> bytes:
    return hmac.digest(nonce.encode(errors="replace"), side.encode(), "sha256")
