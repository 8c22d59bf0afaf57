"""Who is in an elastic job, who waits for a place, and who has to go."""

import math
import time
from collections.abc import Callable, Collection, Iterable

from rankrun.control import rollcall
from rankrun.control.channel.messages import Notice, StandDown, StoodDown, Verdict
from rankrun.control.crew import Crew, Member
from rankrun.control.elastic.wording import left_out
from rankrun.plan import OF_THE_SCRIPT, Elasticity, Rendezvous
from rankrun.report import Ending, JobEnded, Report
from rankrun_preflight.findings import Finding
from rankrun_preflight.hosts import host_names
from rankrun_preflight.ranksets import name_hosts

REVIEW_SECONDS = 0.1


class Roster:
    """`remark` tells the job, and its report, of each host that has gone.

    `losses` are those since the ranks were last started.
    """

    def __init__(
        self, crew: Crew, rendezvous: Rendezvous, limits: Elasticity, remark: Callable[[Finding], None]
    ) -> None:
        self._crew, self._rendezvous, self._limits, self._remark = crew, rendezvous, limits, remark
        self._home = next(member for member in crew.members if member.arrival.is_coordinator)
        self._greeted: set[Member] = set()
        self.losses: list[Finding] = []
        crew.complete = True
        crew.waiting += [member for member in crew.members if member is not self._home]
        crew.members = [self._home]
        for member in self.everyone:
            member.needed = False

    @property
    def everyone(self) -> list[Member]:
        return [*self._crew.members, *self._crew.waiting]

    @property
    def room(self) -> int:
        return self._rendezvous.nnodes - len(self._crew.members)

    @property
    def has_losses(self) -> bool:
        return any(member.lost for member in self._crew.members)

    async def gather(self, last_call: float) -> None:
        """Fills the free places, once the job is full or has had enough for `last_call` seconds."""
        enough_since = short_since = math.inf
        next_notice = time.monotonic() + rollcall.FIRST_NOTICE_SECONDS
        while True:
            self._drop_the_lost()
            self.review_the_waiting()
            now, count = time.monotonic(), len(self.everyone)
            enough = count >= self._limits.least
            enough_since = min(enough_since, now) if enough else math.inf
            short_since = math.inf if enough else min(short_since, now)
            if count >= self._rendezvous.nnodes or now >= enough_since + last_call:
                break
            is_hopeless = bool(self.losses) and not self._limits.is_open
            if not enough and (is_hopeless or now >= short_since + self._rendezvous.join_timeout):
                raise JobEnded(Ending.host_lost(self._too_few(now - short_since)))
            if now >= next_notice:
                self._explain_the_wait(enough_since + last_call - now)
                next_notice = now + rollcall.NOTICE_SECONDS
            await self._crew.wait_until(lambda: False, REVIEW_SECONDS)
        room, crew = self.room, self._crew
        crew.members, crew.waiting = [*crew.members, *crew.waiting[:room]], crew.waiting[room:]

    async def stand_down(self) -> None:
        """Ends whatever the members are doing. Nothing that they said before is heard afterwards."""
        self._crew.on_news = lambda member, message: None
        for member in self._crew.members:
            member.needed = False
        self._drop_the_lost()
        await self._crew.ask_all(StandDown(), StoodDown)

    def review_the_waiting(self) -> None:
        """Forgets those that have gone, and turns away those that were started for another job."""
        self._crew.waiting = [member for member in self._crew.waiting if not member.lost]
        for position, member in enumerate(list(self._crew.waiting)):
            if member not in self._greeted:
                self._greeted.add(member)
                if conflicts := rollcall.conflicts([self._home, member]):
                    self.leave_out([member], Report(Ending.refused(conflicts), ()))
                elif position >= self.room:
                    member.link.send(Notice("the job is full; this node stands by to replace another"))

    def leave_out(self, members: Collection[Member], refusal: Report) -> None:
        crew = self._crew
        crew.members = [member for member in crew.members if member not in members]
        crew.waiting = [member for member in crew.waiting if member not in members]
        for member in members:
            member.needed = False
            if member is self._home:
                crew.onlookers.append(member)
                member.link.send(Notice("no ranks run here; this launcher coordinates the job and must stay"))
            else:
                member.link.send(Verdict(refusal))
        self._remark(left_out(host_names(member.arrival.host for member in members), refusal.findings[0]))

    def _drop_the_lost(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for member in self._crew.members:
            if member.lost:
                by_reason.setdefault(member.lost, []).append(member.arrival.host)
        self._crew.members = [member for member in self._crew.members if not member.lost]
        for reason, hosts in by_reason.items():
            message = f"{name_hosts(hosts)} left the job: {reason}"
            self.losses.append(Finding("host-left", "warning", message, hosts=host_names(hosts)))
            self._remark(self.losses[-1])

    def _explain_the_wait(self, seconds_left: float) -> None:
        count, least = len(self.everyone), self._limits.least
        if count < least:
            text = f"the job needs {least} nodes, and has {count}; waiting for more to join"
        else:
            wait = f"{seconds_left:.0f} s more (last_call_timeout)"
            text = f"the job takes up to {self._rendezvous.nnodes} nodes, and has {count}; waiting {wait}"
        for member in (*self.everyone, *self._crew.onlookers):
            member.link.send(Notice(text))

    def _too_few(self, waited: float) -> Finding:
        here = name_hosts(member.arrival.host for member in self.everyone) or "none"
        message = f"the job needs {self._limits.least} nodes, and has {len(self.everyone)} ({here})"
        message += f" after {waited:.0f} s" * self._limits.is_open
        message = "\n".join([message, *(loss.message for loss in self.losses[-4:])])
        fix = "start rankrun on more nodes, or lower the minimum of --nnodes, or raise --join-timeout."
        if hosts := host_names(host for loss in self.losses for host in loss.hosts):
            return Finding("host-lost", "error", message, fix, hosts=hosts)
        return Finding("host-missing", "error", message, fix)


def blamed(members: Iterable[Member], refusal: Report) -> set[Member]:
    """The members without which the refusal may not recur."""
    members = list(members)
    if any(check.name in OF_THE_SCRIPT and check.status == "fail" for check in refusal.checks):
        return set(members)
    found: set[Member] = set()
    for error in (finding for finding in refusal.findings if finding.severity == "error"):
        ranks = set(error.ranks)
        # Launchers may share a host, so ranks are the better witness.
        named = [member for member in members if not ranks.isdisjoint(member.node.ranks)]
        found.update(named or [member for member in members if member.node.host in error.hosts] or members)
    return found
