"""The coordinator's open port, where agents on other nodes arrive."""

import asyncio
import hmac
import os
import socket
from dataclasses import replace

from rankrun.core.plan import Plan
from rankrun.core.report import Ending, Report
from rankrun.protocol.connection import Connection, ControlConnectionError
from rankrun.protocol.messages import PROTOCOL, AuthChallenge, AuthReply, AuthRequest, NodeInfo, Verdict
from rankrun.protocol.pool import AgentPool
from rankrun_preflight.findings import Finding
from rankrun_preflight.symmetry.compare import duplicate_node_ranks, surplus_host

# Both sides show that they belong to one job and hold its token, without sending the token.

_STEP_SECONDS = 10
# All that a stranger can make us read.
_MAX_BYTES = 4096

WRONG_TOKEN = Finding(
    "wrong-token",
    "error",
    "this launcher and the coordinator do not hold the same RANKRUN_TOKEN",
    "set it to the same value on every node, or on none.",
)


async def admit(link: Connection, job: str, token: str | None) -> bool:
    """The coordinator's side."""
    greeting = AuthChallenge(PROTOCOL, os.urandom(16).hex())
    link.send(greeting)
    knock = await link.expect(AuthRequest, _STEP_SECONDS, _MAX_BYTES)
    if knock.job != _proof(None, "job", job):
        refusal = Finding("other-job", "error", "a job with another --rdzv-id is meeting there")
    elif not hmac.compare_digest(
        knock.proof.encode(errors="replace"), _proof(token, "agent", greeting.nonce).encode()
    ):
        refusal = WRONG_TOKEN
    elif knock.protocol != PROTOCOL:
        message = f"this rankrun speaks protocol {knock.protocol}, and the coordinator's speaks {PROTOCOL}"
        refusal = Finding("protocol-differs", "error", message, "install the same rankrun on every host.")
    else:
        link.send(AuthReply(proof=_proof(token, "coordinator", knock.nonce)))
        return True
    link.send(AuthReply(refusal=refusal))
    return False


async def knock(link: Connection, job: str, token: str | None) -> Finding | None:
    """The agent's side. Returns why it was turned away; raises `NotACoordinator` for any other service."""
    try:
        greeting = await link.expect(AuthChallenge, _STEP_SECONDS / 2, _MAX_BYTES)
    except ControlConnectionError as error:
        raise NotACoordinator(str(error)) from error
    nonce = os.urandom(16).hex()
    link.send(AuthRequest(PROTOCOL, _proof(None, "job", job), nonce, _proof(token, "agent", greeting.nonce)))
    admission = await link.expect(AuthReply, _STEP_SECONDS, _MAX_BYTES)
    if admission.refusal:
        return admission.refusal
    expected = _proof(token, "coordinator", nonce)
    return (
        None
        if hmac.compare_digest(admission.proof.encode(errors="replace"), expected.encode())
        else WRONG_TOKEN
    )


class NotACoordinator(ControlConnectionError):
    pass


def _proof(token: str | None, side: str, text: str) -> str:
    key, message = (part.encode(errors="backslashreplace") for part in (token or "", f"{side} {text}"))
    return hmac.new(key, message, "sha256").hexdigest()


_ARRIVAL_SECONDS = 60


class ControlServer:
    def __init__(self, listener: socket.socket, plan: Plan, pool: AgentPool) -> None:
        self.visited = False
        self._plan, self._pool = plan, pool
        self._visits: set[asyncio.Task[None]] = set()
        self._server = asyncio.create_task(asyncio.start_server(self._accept, sock=listener, backlog=4096))

    async def close(self) -> None:
        """Frees the port for the ranks' store. Admitted agents stay connected."""
        (await self._server).close()
        for visit in self._visits:
            visit.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        visit = asyncio.create_task(self._receive(Connection(reader, writer)))
        self._visits.add(visit)
        visit.add_done_callback(self._visits.discard)

    async def _receive(self, link: Connection) -> None:
        enrolled = False
        try:
            if await admit(link, self._plan.rendezvous.id, self._plan.token):
                self.visited = True
                arrival = await link.expect(NodeInfo, _ARRIVAL_SECONDS)
                if self._pool.complete and not self._plan.rendezvous.elasticity:
                    link.send(Verdict(Report(Ending.refused([self._surplus(arrival)]), ())))
                else:
                    self._pool.enrol(link, arrival)
                    enrolled = True
        except ControlConnectionError:
            pass  # a port scanner, or a launcher that gave up
        finally:
            if not enrolled:
                link.close()

    def _surplus(self, arrival: NodeInfo) -> Finding:
        claims = [
            (a.host, a.node_rank) for a in (*(member.arrival for member in self._pool.members), arrival)
        ]
        if duplicates := duplicate_node_ranks(claims):
            return replace(duplicates[0], hosts=(arrival.host,))
        return surplus_host(arrival.host, len(self._pool.members))
