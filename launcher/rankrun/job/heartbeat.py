"""Finds a launcher that is suspended or stuck. Its kernel still answers, so its connection looks sound.

Beats are counted, not timed, so that a job that was suspended as a whole takes no launcher for silent.
"""

import asyncio
import math
from collections.abc import Callable, Sequence

from rankrun.core import sockets
from rankrun.core.plan import Plan
from rankrun.core.rank_state import RankState
from rankrun.core.report import Ending, Report
from rankrun.protocol.connection import Connection
from rankrun.protocol.messages import Notice, Ping, Pong, Verdict
from rankrun.protocol.pool import HOST_LOST_FIX, AgentPool, Member
from rankrun_preflight.ranksets import finding_on, name_nodes

_BEAT_SECONDS = 1
_NOTICE_BEATS = 10


async def take_heartbeats(pool: AgentPool, plan: Plan) -> None:
    """The coordinator's side. Runs until it is cancelled."""
    was_at_work = False
    while True:
        await asyncio.sleep(_BEAT_SECONDS)
        if was_at_work and not pool.is_at_work:  # the shorter patience starts only now
            for member in pool.members:
                member.missed_beats = min(member.missed_beats, 1)
        was_at_work = pool.is_at_work
        afar = (*pool.members, *pool.waiting, *pool.onlookers)
        for member in (member for member in afar if not (member.lost or member.arrival.is_coordinator)):
            if not member.missed_beats:  # more would fill its socket, and the kernel would hang up
                member.link.send(Ping())
            member.missed_beats += 1
        awaited = [member for member in pool.members if (member.needed or member.askers) and not member.lost]
        _mention(pool, [member for member in awaited if member.missed_beats == _NOTICE_BEATS])
        patience = _patience(plan, pool.is_at_work)
        silent = [member for member in awaited if member.missed_beats * _BEAT_SECONDS > patience]
        if silent == awaited or not pool.is_at_work:
            for member in silent:
                _give_up(member, patience)


def give_up_on_the_silent(pool: AgentPool) -> None:
    """For when other ranks have waited past --hang-timeout for theirs."""
    for member in pool.members:
        if member.needed and not member.lost and member.missed_beats >= _NOTICE_BEATS:
            _give_up(member, member.missed_beats * _BEAT_SECONDS)


class Heartbeat:
    """An agent's side."""

    def __init__(self, link: Connection, plan: Plan, ranks: Callable[[], Sequence[RankState]]) -> None:
        self._link, self._plan, self._ranks = link, plan, ranks
        self._missed_beats = 0

    def answer(self) -> None:
        self._missed_beats = 0
        self._link.send(Pong())

    async def keep(self, say: Callable[[str], None]) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            self._missed_beats += 1
            if self._missed_beats == _NOTICE_BEATS:
                say(f"the coordinator at {self._plan.rendezvous.endpoint} {_no_answer()}")
            ranks = self._ranks()
            is_at_work = bool(ranks) and not any(rank.failed for rank in ranks)
            if is_at_work and any(rank.returncode is None for rank in ranks):
                continue
            if self._missed_beats * _BEAT_SECONDS > (patience := _patience(self._plan, is_at_work)):
                self._link.give_up(f"it {_no_answer(patience)}")


def _patience(plan: Plan, is_at_work: bool) -> float:
    """Ranks work on while their launcher is suspended, so only --hang-timeout ends a job that has them."""
    seconds = (plan.supervision.hang_timeout or math.inf) if is_at_work else plan.rendezvous.join_timeout
    return max(seconds, sockets.limit() + 2 * _BEAT_SECONDS)


def _mention(pool: AgentPool, members: list[Member]) -> None:
    if members:
        nodes = name_nodes([member.node for member in members])
        resume = f" (resume it there with: kill -CONT {members[0].arrival.pid})" * (len(members) == 1)
        pool.tell_all(Notice(f"the launcher of {nodes} {_no_answer()}{resume}"))


def _give_up(member: Member, seconds: float) -> None:
    """It reads the verdict if it ever wakes."""
    reason = f"it {_no_answer(seconds)}"
    message = f"lost the launcher of {name_nodes([member.node])}: {reason}"
    finding = finding_on([member.node], "host-lost", "error", message, HOST_LOST_FIX)
    member.link.send(Verdict(Report(Ending.host_lost(finding), ())))
    member.link.give_up(reason)


def _no_answer(seconds: float = _NOTICE_BEATS * _BEAT_SECONDS) -> str:
    return f"has not answered for {seconds:.0f} s, and may be suspended"
