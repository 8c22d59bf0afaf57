"""The user starts one launcher on each node, as with torchrun. They meet at the rendezvous endpoint.

The first launcher on the endpoint's host coordinates, whatever its node rank, so that even a job
without a node 0 gets a roll call.
"""

import asyncio
import errno
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from rankrun.core import sockets
from rankrun.core.plan import Plan
from rankrun.core.report import Ending, JobEnded
from rankrun.job.coordinator import Coordinator
from rankrun.job.membership import FIRST_NOTICE_SECONDS, NOTICE_SECONDS
from rankrun.protocol.connection import Connection, ControlConnectionError
from rankrun.protocol.messages import NodeInfo
from rankrun.protocol.pool import AgentPool
from rankrun.protocol.server import ControlServer, NotACoordinator, knock
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_hosts

_CONNECT_SECONDS = 5
_STRANGER_SECONDS = 3
_RETRY_SECONDS = 0.1
_SLOWEST_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Seat:
    """An agent's link, and the coordinator at its other end if that runs in this process."""

    link: Connection
    coordinating: asyncio.Task[None] | None = None


async def join(plan: Plan, say: Callable[[str], None]) -> Seat:
    """Raises `JobEnded` if there is no job to join."""
    rendezvous = plan.rendezvous
    if rendezvous.nnodes == 1:
        return await _coordinate(plan, AgentPool(), None)
    began = time.monotonic()
    next_notice = began + FIRST_NOTICE_SECONDS
    search = _Search(plan)
    try:
        while (seat := await search.try_once()) is None:
            waited = time.monotonic() - began
            if waited >= rendezvous.join_timeout:
                raise JobEnded(Ending.host_lost(_no_coordinator(plan, waited, search.obstacle)))
            if time.monotonic() >= next_notice:
                say(f"waiting for {_whom(plan)} at {rendezvous.endpoint}: {search.obstacle}{_others(plan)}")
                next_notice += NOTICE_SECONDS
            await asyncio.sleep(min(_RETRY_SECONDS + waited / 20, _SLOWEST_RETRY_SECONDS))
        return seat
    finally:
        await search.close()


class _Search:
    """Listens at the endpoint's port if this may be its host, and dials the endpoint.

    Behind NAT or a Kubernetes service a host cannot tell whether an address is its own. Being reached
    there, by itself or by another launcher, settles it.
    """

    def __init__(self, plan: Plan) -> None:
        self.obstacle = ""
        self._plan, self._rendezvous, self._is_endpoint = plan, plan.rendezvous, plan.rendezvous.is_host
        self._pool = AgentPool()
        self._server: ControlServer | None = None
        self._stranger_since = math.inf

    async def try_once(self) -> Seat | None:
        if self._rendezvous.is_host is None and not self._is_endpoint:  # a new name may take time to resolve
            self._is_endpoint = await asyncio.to_thread(sockets.is_local, self._rendezvous.host)
        if self._server is None and (self._is_endpoint or self._rendezvous.node_rank == 0):
            self._open_server()
        link = None if self._is_coordinator() else await self._dial()
        if not self._is_coordinator():
            return Seat(link) if link else None
        if link:  # we reached ourselves
            link.close()
        server, self._server = self._server, None
        return await _coordinate(self._plan, self._pool, server)

    async def close(self) -> None:
        if self._server:
            await self._server.close()

    def _is_coordinator(self) -> bool:
        certain = self._rendezvous.is_host or (self._is_endpoint and self._rendezvous.node_rank == 0)
        return self._server is not None and (bool(certain) or self._server.visited)

    def _open_server(self) -> None:
        try:
            self._server = ControlServer(sockets.listen(self._rendezvous.port), self._plan, self._pool)
        except OSError as error:
            # A port that is taken may be held by another launcher of this job.
            hopeless = (
                error.errno != errno.EADDRINUSE or time.monotonic() - self._stranger_since > _STRANGER_SECONDS
            )
            if hopeless and self._is_endpoint and not self._rendezvous.node_rank:
                raise JobEnded(Ending.refused([sockets.port_in_use(self._rendezvous.port, error)])) from error

    async def _dial(self) -> Connection | None:
        stranger_since, self._stranger_since = min(self._stranger_since, time.monotonic()), math.inf
        try:
            return await _connect(self._plan)
        except NotACoordinator:
            self._stranger_since = stranger_since
            self.obstacle = "what listens there is not a rankrun that awaits nodes"
        except (ControlConnectionError, OSError, asyncio.TimeoutError) as error:
            self.obstacle = _describe(error)
        return None


async def _coordinate(plan: Plan, pool: AgentPool, server: ControlServer | None) -> Seat:
    ours, theirs = await Connection.pair()

    async def coordinate() -> None:
        try:
            pool.enrol(theirs, await theirs.expect(NodeInfo, _CONNECT_SECONDS))
            if limits := plan.rendezvous.elasticity:
                from rankrun.job.elastic_coordinator import ElasticCoordinator

                await ElasticCoordinator(plan, pool, server, limits).run()
            else:
                await Coordinator(plan, pool, server).run()
        finally:
            theirs.close()

    return Seat(ours, asyncio.create_task(coordinate()))


async def _connect(plan: Plan) -> Connection:
    connecting = asyncio.open_connection(
        plan.rendezvous.host, plan.rendezvous.port, happy_eyeballs_delay=0.25
    )
    link = Connection(*await asyncio.wait_for(connecting, _CONNECT_SECONDS))
    try:
        if refusal := await knock(link, plan.rendezvous.id, plan.token):
            if refusal.code == "other-job":  # it frees the port once it has formed
                raise ControlConnectionError(refusal.message)
            raise JobEnded(Ending.refused([refusal]))
    except BaseException:
        link.close()
        raise
    return link


def _describe(error: Exception) -> str:
    if isinstance(error, ControlConnectionError):
        return str(error)
    if isinstance(error, asyncio.TimeoutError):
        return "no answer"
    if isinstance(error, ConnectionRefusedError) or f"Errno {errno.ECONNREFUSED}" in str(error):
        return "nothing listens there"
    return str(getattr(error, "strerror", None) or error).lower()


def _whom(plan: Plan) -> str:
    return "node 0" if plan.rendezvous.node_rank else "the coordinator"


def _others(plan: Plan) -> str:
    """Without a coordinator there is no roll call, so any of them may be missing."""
    others = [name for node, name in enumerate(plan.rendezvous.names) if node != plan.rendezvous.node_rank]
    return f"; the job also needs {name_hosts(others)}" if others else ""


def _no_coordinator(plan: Plan, waited: float, obstacle: str) -> Finding:
    message = f"{_whom(plan)} was not found at {plan.rendezvous.endpoint} within {waited:.0f} s: {obstacle}"
    message += _others(plan)
    fix = (
        plan.rendezvous.advice
        or "start rankrun on that host, and check the address, the port and the firewall."
    )
    return Finding("host-missing", "error", message, fix, hosts=(plan.rendezvous.host,))
