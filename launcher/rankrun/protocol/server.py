"""The coordinator's listening port, and both sides of the handshake on it.

In the handshake each side proves that it belongs to the job and holds its token, without sending the token.
"""

import asyncio
import hmac
import os
import socket
from dataclasses import replace

from rankrun.core.plan import Plan
from rankrun.core.report import JobResult, Report
from rankrun.protocol.connection import Connection, ControlConnectionError
from rankrun.protocol.messages import PROTOCOL, AuthChallenge, AuthReply, AuthRequest, NodeInfo, Verdict
from rankrun.protocol.pool import AgentPool
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import debug
from rankrun_preflight.symmetry import duplicate_node_ranks, surplus_host

_STEP_SECONDS = 10
_NODE_INFO_SECONDS = 60
# The most that an unauthenticated peer can make us read.
_MAX_HANDSHAKE_BYTES = 4096

_WRONG_TOKEN = Finding(
    "wrong-token",
    "error",
    "this launcher and the coordinator do not hold the same RANKRUN_TOKEN",
    "set it to the same value on every node, or on none.",
)


class NotACoordinator(ControlConnectionError):
    """Some other service listens at the rendezvous endpoint."""


class ControlServer:
    """Accepts agents at the rendezvous endpoint, and adds them to the pool."""

    def __init__(self, listener: socket.socket, plan: Plan, pool: AgentPool) -> None:
        self.was_reached = False  # by a launcher of this job
        self._plan, self._pool = plan, pool
        self._handshakes: set[asyncio.Task[None]] = set()
        self._server = asyncio.create_task(asyncio.start_server(self._accept, sock=listener, backlog=4096))

    async def close(self) -> None:
        """Frees the port for the ranks' store. Agents that have joined stay connected."""
        (await self._server).close()
        for handshake in self._handshakes:
            handshake.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        handshake = asyncio.create_task(self._admit(Connection(reader, writer)))
        self._handshakes.add(handshake)
        handshake.add_done_callback(self._handshakes.discard)

    async def _admit(self, link: Connection) -> None:
        has_joined = False
        try:
            if await _authenticate_agent(link, self._plan.rendezvous.id, self._plan.token):
                self.was_reached = True
                info = await link.expect(NodeInfo, _NODE_INFO_SECONDS)
                if self._pool.is_formed and not self._plan.rendezvous.elasticity:
                    link.send(Verdict(Report(JobResult.refused([self._explain_surplus(info)]), ())))
                else:
                    self._pool.add(link, info)
                    has_joined = True
        except ControlConnectionError as error:  # a port scanner, or a launcher that gave up
            debug(f"dropped a connection from {link.peer_address}: {error}")
        finally:
            if not has_joined:
                link.close()

    def _explain_surplus(self, info: NodeInfo) -> Finding:
        infos = [*(member.info for member in self._pool.members), info]
        if duplicates := duplicate_node_ranks([(each.host, each.node_rank) for each in infos]):
            return replace(duplicates[0], hosts=(info.host,))
        return surplus_host(info.host, len(self._pool.members))


async def _authenticate_agent(link: Connection, job: str, token: str | None) -> bool:
    """The coordinator's side of the handshake. Returns whether the agent was accepted."""
    challenge = AuthChallenge(PROTOCOL, os.urandom(16).hex())
    link.send(challenge)
    request = await link.expect(AuthRequest, _STEP_SECONDS, _MAX_HANDSHAKE_BYTES)
    if request.job != _proof(None, "job", job):
        refusal = Finding("other-job", "error", "a job with another --rdzv-id is meeting there")
    elif not _matches(request.proof, _proof(token, "agent", challenge.nonce)):
        refusal = _WRONG_TOKEN
    elif request.protocol != PROTOCOL:
        message = f"this rankrun speaks protocol {request.protocol}, and the coordinator's speaks {PROTOCOL}"
        refusal = Finding("protocol-differs", "error", message, "install the same rankrun on every host.")
    else:
        link.send(AuthReply(proof=_proof(token, "coordinator", request.nonce)))
        return True
    link.send(AuthReply(refusal=refusal))
    return False


async def authenticate(link: Connection, job: str, token: str | None) -> Finding | None:
    """The agent's side of the handshake. Returns why it was rejected, if it was.

    Raises `NotACoordinator` if the peer does not open with a challenge.
    """
    try:
        challenge = await link.expect(AuthChallenge, _STEP_SECONDS / 2, _MAX_HANDSHAKE_BYTES)
    except ControlConnectionError as error:
        raise NotACoordinator(str(error)) from error
    nonce = os.urandom(16).hex()
    link.send(AuthRequest(PROTOCOL, _proof(None, "job", job), nonce, _proof(token, "agent", challenge.nonce)))
    reply = await link.expect(AuthReply, _STEP_SECONDS, _MAX_HANDSHAKE_BYTES)
    if reply.refusal:
        return reply.refusal
    return None if _matches(reply.proof, _proof(token, "coordinator", nonce)) else _WRONG_TOKEN


def _proof(token: str | None, side: str, text: str) -> str:
    key, message = (part.encode(errors="backslashreplace") for part in (token or "", f"{side} {text}"))
    return hmac.new(key, message, "sha256").hexdigest()


def _matches(received: str, expected: str) -> bool:
    return hmac.compare_digest(received.encode(errors="replace"), expected.encode())
