"""Who is in an elastic job, who waits for a place, and who has to go."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from rankrun.checks.preflight import as_asked, whole
from rankrun.checks.reachability.check import check_reachability
from rankrun.checks.reachability.probe import Trial
from rankrun.checks.symmetry.check import compare_hosts, reread_scripts
from rankrun.core.plan import CHECKS, OF_THE_SCRIPT, REHEARSAL, Elasticity, Plan, Rendezvous
from rankrun.core.report import Ending, JobEnded, Report, Run
from rankrun.job import membership
from rankrun.job.membership import left_out
from rankrun.protocol.messages import (
    Assign,
    Assigned,
    Notice,
    OpenStore,
    StandDown,
    StoodDown,
    StoreOpened,
    Verdict,
)
from rankrun.protocol.pool import AgentPool, Member
from rankrun.runtimes.environment import Store
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.ranksets import Node, host_names, name_hosts

REVIEW_SECONDS = 0.1


class Roster:
    """`remark` tells the job, and its report, of each host that has gone.

    `losses` are those since the ranks were last started.
    """

    def __init__(
        self, pool: AgentPool, rendezvous: Rendezvous, limits: Elasticity, remark: Callable[[Finding], None]
    ) -> None:
        self._pool, self._rendezvous, self._limits, self._remark = pool, rendezvous, limits, remark
        self._home = next(member for member in pool.members if member.arrival.is_coordinator)
        self._greeted: set[Member] = set()
        self.losses: list[Finding] = []
        pool.complete = True
        pool.waiting += [member for member in pool.members if member is not self._home]
        pool.members = [self._home]
        for member in self.everyone:
            member.needed = False

    @property
    def everyone(self) -> list[Member]:
        return [*self._pool.members, *self._pool.waiting]

    @property
    def room(self) -> int:
        return self._rendezvous.nnodes - len(self._pool.members)

    @property
    def has_losses(self) -> bool:
        return any(member.lost for member in self._pool.members)

    async def gather(self, last_call: float) -> None:
        """Fills the free places, once the job is full or has had enough for `last_call` seconds."""
        enough_since = short_since = math.inf
        next_notice = time.monotonic() + membership.FIRST_NOTICE_SECONDS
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
                next_notice = now + membership.NOTICE_SECONDS
            await self._pool.wait_until(lambda: False, REVIEW_SECONDS)
        room, pool = self.room, self._pool
        pool.members, pool.waiting = [*pool.members, *pool.waiting[:room]], pool.waiting[room:]

    async def stand_down(self) -> None:
        """Ends whatever the members are doing. Nothing that they said before is heard afterwards."""
        self._pool.on_news = lambda member, message: None
        for member in self._pool.members:
            member.needed = False
        self._drop_the_lost()
        await self._pool.ask_all(StandDown(), StoodDown)

    def review_the_waiting(self) -> None:
        """Forgets those that have gone, and turns away those that were started for another job."""
        self._pool.waiting = [member for member in self._pool.waiting if not member.lost]
        for position, member in enumerate(list(self._pool.waiting)):
            if member not in self._greeted:
                self._greeted.add(member)
                if conflicts := membership.conflicts([self._home, member]):
                    self.leave_out([member], Report(Ending.refused(conflicts), ()))
                elif position >= self.room:
                    member.link.send(Notice("the job is full; this node stands by to replace another"))

    def leave_out(self, members: Collection[Member], refusal: Report) -> None:
        pool = self._pool
        pool.members = [member for member in pool.members if member not in members]
        pool.waiting = [member for member in pool.waiting if member not in members]
        for member in members:
            member.needed = False
            if member is self._home:
                pool.onlookers.append(member)
                member.link.send(Notice("no ranks run here; this launcher coordinates the job and must stay"))
            else:
                member.link.send(Verdict(refusal))
        self._remark(left_out(host_names(member.arrival.host for member in members), refusal.findings[0]))

    def _drop_the_lost(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for member in self._pool.members:
            if member.lost:
                by_reason.setdefault(member.lost, []).append(member.arrival.host)
        self._pool.members = [member for member in self._pool.members if not member.lost]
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
        for member in (*self.everyone, *self._pool.onlookers):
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


# Checks a newcomer against a few hosts of the running job, whose ranks notice nothing.

_WITNESSES = 3


class Vetting:
    def __init__(self, pool: AgentPool, run: Run, newcomer: Member, probe_timeout: float | None) -> None:
        self._pool, self._run, self._newcomer, self._probe_timeout = pool, run, newcomer, probe_timeout
        arrivals = [member.arrival for member in (*pool.members, newcomer)]
        self._skip = {"scan", *(name for arrival in arrivals for name in arrival.skip)}
        self._strict = any(arrival.strict for arrival in arrivals)
        self._results: dict[str, CheckResult] = {}

    async def refusal(self) -> Report | None:
        """Raises `JobEnded` if the newcomer or a witness is lost meanwhile."""
        newcomer, members, run = self._newcomer, self._pool.members, self._run
        nproc, role = newcomer.arrival.nproc, newcomer.arrival.role
        newcomer.node = Node(newcomer.arrival.host, run.nnodes, run.world_size, nproc)
        present = (member for member in members if not member.lost)
        witnesses = sorted(present, key=lambda member: member.arrival.role != role)[:_WITNESSES]
        if differing := membership.differing_flags([*witnesses, newcomer]):
            return Report(Ending.refused(differing), ())
        grown = replace(run, world_size=run.world_size + nproc, nnodes=run.nnodes + 1)
        place = membership.places([*members, newcomer], grown)[newcomer]
        with self._pool.huddle([*witnesses, newcomer]) as huddle:
            request = Assign(place, tuple(self._skip), provisional=True)
            for result in (await huddle.ask({newcomer: request}, Assigned))[newcomer].results:
                if result.name != "reachability":
                    self._note(result)
            if "symmetry" not in self._skip:
                await reread_scripts(huddle)
                self._note(await compare_hosts(huddle))
            if "reachability" not in self._skip and not self._has_failed():
                self._note(await check_reachability(huddle, self._try_alone, self._skip, None))
        return Report(Ending.refused(), whole(self._results, self._skip)) if self._has_failed() else None

    async def _try_alone(self) -> CheckResult:
        """The trial collective among the newcomer's own ranks, since the other hosts' devices are taken."""
        newcomer, nproc = self._newcomer, self._newcomer.arrival.nproc
        newcomer.node = Node(newcomer.arrival.host, 0, 0, nproc)
        place = membership.places([newcomer], replace(self._run, world_size=nproc, nnodes=1))[newcomer]
        place = replace(place, master_addr="localhost", shared_addr="localhost")
        with self._pool.huddle([newcomer]) as alone:

            async def open_store(for_probe: bool) -> Store:
                store = (await alone.ask_all(OpenStore(for_probe), StoreOpened))[newcomer].store
                if isinstance(store, Finding):
                    raise JobEnded(Ending.refused([store]))
                return store

            await alone.ask_all(Assign(place, (*CHECKS, REHEARSAL), provisional=True), Assigned)
            result = await Trial(alone, open_store, self._probe_timeout).run()
        aside = f"\n\nThe ranks of {newcomer.arrival.host} were tried alone, and are numbered from 0 here."
        findings = tuple(replace(each, message=each.message + aside) for each in result.findings)
        return replace(result, findings=findings)

    def _note(self, result: CheckResult) -> None:
        self._results[result.name] = as_asked(result, self._skip, self._strict)

    def _has_failed(self) -> bool:
        return any(result.status == "fail" for result in self._results.values())


# Looks after newcomers while the ranks run, and says when the job should restart to take them in.

# Beyond the slowest trial. A launcher that is suspended must not keep the others out.
_VETTING_SECONDS = 600


class Admission:
    def __init__(self, plan: Plan, pool: AgentPool, roster: Roster, run: Run, last_call: float) -> None:
        self._plan, self._pool, self._roster, self._run, self._last_call = plan, pool, roster, run, last_call

    async def keep(self, make_way: Callable[[], None]) -> None:
        """Runs until it is cancelled. The last call passes while the job trains."""
        fit: set[Member] = set()
        fit_since = math.inf
        while True:
            await asyncio.sleep(REVIEW_SECONDS)
            self._roster.review_the_waiting()
            candidates = self._pool.waiting[: self._roster.room]
            fit.intersection_update(candidates)
            fit_since = min(fit_since, time.monotonic()) if fit else math.inf
            if unchecked := [member for member in candidates if member not in fit]:
                if await self._is_fit(unchecked[0]):
                    fit.add(unchecked[0])
            elif fit and (len(fit) == self._roster.room or time.monotonic() >= fit_since + self._last_call):
                make_way()

    async def _is_fit(self, newcomer: Member) -> bool:
        newcomer.link.send(Notice("the job is running; this node is checked before it joins"))
        with Guard("the check of a joining node") as guard:
            return await self._passes_checks(newcomer)
        newcomer.link.send(Notice(f"this node will be checked at the restart, since {guard.note}"))
        return True

    async def _passes_checks(self, newcomer: Member) -> bool:
        vetting = Vetting(self._pool, self._run, newcomer, self._plan.preflight.probe_timeout)
        try:
            refusal = await asyncio.wait_for(vetting.refusal(), _VETTING_SECONDS)
        except asyncio.TimeoutError:
            message = f"{newcomer.arrival.host} did not finish its checks within {_VETTING_SECONDS} s"
            refusal = Report(Ending.host_lost(Finding("host-lost", "error", message)), ())
        except JobEnded as ended:
            if ended.ending.outcome != "refused":
                return False
            refusal = Report(ended.ending, ())
        if refusal:
            self._roster.leave_out([newcomer], refusal)
        return refusal is None
