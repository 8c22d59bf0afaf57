"""The rendezvous: how a launcher finds the coordinator, or becomes it.

As with torchrun, one launcher runs on each node, and they meet at the rendezvous endpoint. The first launcher
on the endpoint's host coordinates, whatever its node rank, so that a missing node 0 can be reported too.
"""

import asyncio
import errno
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from rankrun.core import sockets
from rankrun.core.plan import Plan
from rankrun.core.report import JobEnded, JobResult
from rankrun.job.coordinator import Coordinator
from rankrun.job.membership import FIRST_NOTICE_SECONDS, NOTICE_SECONDS
from rankrun.protocol.connection import Connection, ControlConnectionError
from rankrun.protocol.messages import NodeInfo
from rankrun.protocol.pool import AgentPool
from rankrun.protocol.server import ControlServer, NotACoordinator, authenticate
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_hosts

_CONNECT_SECONDS = 5
# How long another service must have answered on our port before the port counts as taken.
_OTHER_SERVICE_SECONDS = 3
_RETRY_SECONDS = 0.1
_SLOWEST_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Joined:
    """An agent's connection to the coordinator, and the coordinator's task if it runs in this process."""

    link: Connection
    coordinator: asyncio.Task[None] | None = None


async def join(plan: Plan, say: Callable[[str], None]) -> Joined:
    """Connects to the coordinator, or starts it. Raises `JobEnded` if neither is possible."""
    rendezvous = plan.rendezvous
    if rendezvous.nnodes == 1:
        return await _coordinate(plan, AgentPool(), None)
    began = time.monotonic()
    next_notice = began + FIRST_NOTICE_SECONDS
    search = _Search(plan)
    try:
        while (joined := await search.try_once()) is None:
            waited = time.monotonic() - began
            if waited >= rendezvous.join_timeout:
                raise JobEnded(JobResult.host_lost(_no_coordinator(plan, waited, search.last_error)))
            if time.monotonic() >= next_notice:
                where = f"{_coordinator_name(plan)} at {rendezvous.endpoint}"
                say(f"waiting for {where}: {search.last_error}{_other_nodes(plan)}")
                next_notice += NOTICE_SECONDS
            await asyncio.sleep(min(_RETRY_SECONDS + waited / 20, _SLOWEST_RETRY_SECONDS))
        return joined
    finally:
        await search.close()


class _Search:
    """Connects to the endpoint, and also listens on its port if this may be the endpoint's host.

    Behind NAT or a Kubernetes service, a host cannot tell whether an address is its own. It knows once a
    connection to that address arrives, whether from itself or from another launcher.
    """

    def __init__(self, plan: Plan) -> None:
        self.last_error = ""
        self._plan, self._rendezvous, self._is_endpoint = plan, plan.rendezvous, plan.rendezvous.is_host
        self._pool = AgentPool()
        self._server: ControlServer | None = None
        self._other_service_since = math.inf

    async def try_once(self) -> Joined | None:
        if self._rendezvous.is_host is None and not self._is_endpoint:  # a new name may take time to resolve
            self._is_endpoint = await asyncio.to_thread(sockets.is_local, self._rendezvous.host)
        if self._server is None and (self._is_endpoint or self._rendezvous.node_rank == 0):
            self._open_server()
        link = None if self._is_coordinator() else await self._dial()
        if not self._is_coordinator():
            return Joined(link) if link else None
        if link:  # we reached ourselves
            link.close()
        server, self._server = self._server, None
        return await _coordinate(self._plan, self._pool, server)

    async def close(self) -> None:
        if self._server:
            await self._server.close()

    def _is_coordinator(self) -> bool:
        is_certain = self._rendezvous.is_host or (self._is_endpoint and self._rendezvous.node_rank == 0)
        return self._server is not None and (bool(is_certain) or self._server.was_reached)

    def _open_server(self) -> None:
        try:
            self._server = ControlServer(sockets.listen(self._rendezvous.port), self._plan, self._pool)
        except OSError as error:
            # A port that is in use may be held by another launcher of this job.
            is_taken = time.monotonic() - self._other_service_since > _OTHER_SERVICE_SECONDS
            is_hopeless = is_taken or error.errno != errno.EADDRINUSE
            if is_hopeless and self._is_endpoint and not self._rendezvous.node_rank:
                raise JobEnded(
                    JobResult.refused([sockets.port_in_use(self._rendezvous.port, error)])
                ) from error

    async def _dial(self) -> Connection | None:
        other_service_since, self._other_service_since = (
            min(self._other_service_since, time.monotonic()),
            math.inf,
        )
        try:
            return await _connect(self._plan)
        except NotACoordinator:
            self._other_service_since = other_service_since
            self.last_error = "the service on that port is not a rankrun coordinator"
        except (ControlConnectionError, OSError, asyncio.TimeoutError) as error:
            self.last_error = _describe_error(error)
        return None


async def _coordinate(plan: Plan, pool: AgentPool, server: ControlServer | None) -> Joined:
    ours, theirs = await Connection.pair()

    async def coordinate() -> None:
        try:
            pool.add(theirs, await theirs.expect(NodeInfo, _CONNECT_SECONDS))
            await Coordinator(plan, pool, server).run()
        finally:
            theirs.close()

    return Joined(ours, asyncio.create_task(coordinate()))


async def _connect(plan: Plan) -> Connection:
    connecting = asyncio.open_connection(
        plan.rendezvous.host, plan.rendezvous.port, happy_eyeballs_delay=0.25
    )
    link = Connection(*await asyncio.wait_for(connecting, _CONNECT_SECONDS))
    try:
        if refusal := await authenticate(link, plan.rendezvous.id, plan.token):
            if refusal.code == "other-job":  # that job frees the port after its rendezvous
                raise ControlConnectionError(refusal.message)
            raise JobEnded(JobResult.refused([refusal]))
    except BaseException:
        link.close()
        raise
    return link


def _describe_error(error: Exception) -> str:
    if isinstance(error, ControlConnectionError):
        return str(error)
    if isinstance(error, asyncio.TimeoutError):
        return "no answer"
    if isinstance(error, ConnectionRefusedError) or f"Errno {errno.ECONNREFUSED}" in str(error):
        return "nothing listens there"
    return str(getattr(error, "strerror", None) or error).lower()


def _coordinator_name(plan: Plan) -> str:
    return "node 0" if plan.rendezvous.node_rank else "the coordinator"


def _other_nodes(plan: Plan) -> str:
    """Names the other nodes. Without a coordinator, there is no telling which of them are missing."""
    others = [name for node, name in enumerate(plan.rendezvous.names) if node != plan.rendezvous.node_rank]
    return f"; the job also needs {name_hosts(others)}" if others else ""


def _no_coordinator(plan: Plan, waited: float, last_error: str) -> Finding:
    message = f"{_coordinator_name(plan)} was not found at {plan.rendezvous.endpoint} within {waited:.0f} s"
    message += f": {last_error}{_other_nodes(plan)}"
    fix = (
        plan.rendezvous.advice
        or "start rankrun on that host, and check the address, the port and the firewall."
    )
    return Finding("host-missing", "error", message, fix, hosts=(plan.rendezvous.host,))
