"""Heartbeats, which find a launcher that is suspended or stuck.

TCP keepalive cannot, because that launcher's kernel still answers. Missed beats are counted rather than
timed, so that no launcher is blamed when the whole job is suspended and resumed.
"""

import asyncio
import math
from collections.abc import Callable, Sequence

from rankrun.core import sockets
from rankrun.core.plan import Plan
from rankrun.core.rank_state import RankState
from rankrun.core.report import JobResult, Report
from rankrun.job.deputy import appoint_deputy
from rankrun.protocol.connection import Connection
from rankrun.protocol.messages import Notice, Ping, Pong, Verdict
from rankrun.protocol.pool import HOST_LOST_FIX, AgentPool, Member
from rankrun_preflight.ranksets import finding_on, name_nodes

_BEAT_SECONDS = 1
_BEATS_BEFORE_NOTICE = 10


async def send_heartbeats(pool: AgentPool, plan: Plan) -> None:
    """The coordinator's side. It runs until it is cancelled."""
    ranks_were_running = False
    while True:
        await asyncio.sleep(_BEAT_SECONDS)
        if ranks_were_running and not pool.ranks_running:  # the shorter timeout counts from here
            for member in pool.members:
                member.missed_beats = min(member.missed_beats, 1)
        ranks_were_running = pool.ranks_running
        _ping(pool)
        appoint_deputy(pool)
        awaited = [m for m in pool.members if (m.needed or m.reply_to) and not m.lost]
        _announce_silence(pool, [m for m in awaited if m.missed_beats == _BEATS_BEFORE_NOTICE])
        timeout = _timeout(plan, pool.ranks_running)
        silent = [member for member in awaited if member.missed_beats * _BEAT_SECONDS > timeout]
        if silent == awaited or not pool.ranks_running:
            for member in silent:
                _drop(member, timeout)


def drop_silent_agents(pool: AgentPool) -> None:
    """Treats silent launchers as lost. It is called once ranks have waited past --hang-timeout."""
    for member in pool.members:
        if member.needed and not member.lost and member.missed_beats >= _BEATS_BEFORE_NOTICE:
            _drop(member, member.missed_beats * _BEAT_SECONDS)


def drop_silent_spares(spares: Sequence[Member]) -> None:
    """Treats a spare as lost after the host timeout, since no ranks depend on it."""
    for spare in spares:
        if not spare.lost and spare.missed_beats * _BEAT_SECONDS > sockets.host_timeout():
            _drop(spare, spare.missed_beats * _BEAT_SECONDS)


class Heartbeat:
    """An agent's side, which notices when the coordinator's pings stop."""

    def __init__(self, link: Connection, plan: Plan, ranks: Callable[[], Sequence[RankState]]) -> None:
        self._link, self._plan, self._ranks = link, plan, ranks
        self._missed_beats = 0

    def answer(self) -> None:
        self._missed_beats = 0
        self._link.send(Pong())

    async def monitor(self, say: Callable[[str], None]) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            self._missed_beats += 1
            if self._missed_beats == _BEATS_BEFORE_NOTICE:
                say(f"the coordinator at {self._plan.rendezvous.endpoint} {_no_answer()}")
            ranks = self._ranks()
            are_healthy = bool(ranks) and not any(rank.failed for rank in ranks)
            if are_healthy and any(rank.returncode is None for rank in ranks):
                continue
            timeout = _timeout(self._plan, are_healthy)
            if self._missed_beats * _BEAT_SECONDS > timeout:
                self._link.give_up(f"it {_no_answer(timeout)}")


def _ping(pool: AgentPool) -> None:
    for member in (*pool.members, *pool.waiting, *pool.observers):
        if member.lost or member.info.is_coordinator:
            continue
        # Only one ping is ever unanswered. More would fill the socket, and the kernel would close it.
        if not member.missed_beats:
            member.link.send(Ping())
        member.missed_beats += 1


def _timeout(plan: Plan, ranks_running: bool) -> float:
    """Ranks keep working while their launcher is suspended, so only --hang-timeout ends a running job."""
    seconds = (plan.supervision.hang_timeout or math.inf) if ranks_running else plan.rendezvous.join_timeout
    return max(seconds, sockets.host_timeout() + 2 * _BEAT_SECONDS)


def _announce_silence(pool: AgentPool, members: list[Member]) -> None:
    if not members:
        return
    text = f"the launcher of {name_nodes([member.node for member in members])} {_no_answer()}"
    if len(members) == 1:
        text += f" (resume it there with: kill -CONT {members[0].info.pid})"
    pool.broadcast(Notice(text))


def _drop(member: Member, seconds: float) -> None:
    """Treats the launcher as lost. It is sent a final report, which it reads if it ever resumes."""
    reason = f"it {_no_answer(seconds)}"
    message = f"lost the launcher of {name_nodes([member.node])}: {reason}"
    finding = finding_on([member.node], "host-lost", "error", message, HOST_LOST_FIX)
    member.link.send(Verdict(Report(JobResult.host_lost(finding), ())))
    member.link.give_up(reason)


def _no_answer(seconds: float = _BEATS_BEFORE_NOTICE * _BEAT_SECONDS) -> str:
    return f"has not answered for {seconds:.0f} s, and may be suspended"
