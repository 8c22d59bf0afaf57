"""The membership of a job with --spare-nodes, which keeps its size by replacing nodes.

Every launcher without ranks is one of the pool's observers, so it follows the job and exits with its code.
That includes a node that was replaced: srun would take an earlier exit for the failure of the whole step.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import replace

from rankrun.checks import SPECS
from rankrun.checks.devices import BROKEN, hosts_with_bad_devices
from rankrun.core.plan import Plan
from rankrun.core.report import JobEnded, JobResult, Report, RunInfo
from rankrun.job.admission import check_admission
from rankrun.job.attempt import Attempt
from rankrun.job.heartbeat import drop_silent_spares
from rankrun.job.membership import (
    AttemptResult,
    FixedGroup,
    follows_from_loss,
    host_left_out,
    node_order,
    nodes_at_fault,
    nodes_named,
    reset_nodes,
)
from rankrun.protocol.messages import Notice
from rankrun.protocol.pool import AgentPool, Member
from rankrun.runtimes.environment import Store
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.ranksets import host_names, name_hosts, name_ranks

_POLL_SECONDS = 1.0
# A spare that has missed this many heartbeats may be suspended, and would hold up the restart.
_MISSED_BEATS = 5


class SpareGroup(FixedGroup):
    """A fixed number of members, and spares that take over a member's ranks. `warn` reports each change."""

    def __init__(self, plan: Plan, pool: AgentPool, warn: Callable[[Finding], None]) -> None:
        super().__init__(plan.rendezvous, pool)
        self._plan, self._warn = plan, warn
        self._spares: list[Member] = []
        self._suspects: set[Member] = set()  # the spares that may be bad, which are the last resort
        self._leaving: list[Member] = []  # replaced since the last reset
        self._unfit: set[Member] = set()

    async def gather(self, previous: Set[Member]) -> None:
        if not self._pool.is_formed:
            await super().gather(previous)
            self._set_spares_aside()
        self._forget_lost_spares()
        if lost := self._lost_members():
            loss = self._pool.explain_loss(lost)
            if not self._can_replace(lost):
                raise JobEnded(_without_spare(lost, loss))
            self._replace(lost, loss)

    async def check_reserve(self, run: RunInfo, warnings: Sequence[Finding]) -> None:
        for spare in [spare for spare in self._spares if not spare.is_assigned]:
            with Guard("the check of a spare", unless=JobEnded) as guard:
                await self._check_spare(spare, run, {warning.code for warning in warnings} - BROKEN)
            if guard.fault:
                self._say(f"the spare {spare.info.host} is not checked, since {guard.note}")
        self._forget_lost_spares()
        for warning in (warning for warning in warnings if warning.code in BROKEN):
            for member in nodes_named(self._pool.members, warning):
                if outcome := self.leave_out(member, is_certain=False):
                    self._unfit.add(member)
                    self._warn(host_left_out((member.info.host,), warning, outcome))
        if self._leaving:  # the checks are run again, with the new members
            return
        if self._spares:
            hosts = name_hosts(spare.info.host for spare in self._spares)
            self._say(f"holding {hosts} in reserve as {'spares' if self._spares[1:] else 'a spare'}")
        else:
            self._say("the job has no spare left")

    def unfit_spares(self) -> Set[str]:
        return {node.info.host for node in self._unfit.difference(self._pool.members)}

    def recover_from_loss(self, ending: JobResult) -> None:
        lost = self._lost_members()
        if ending.outcome != "host-lost" or self._pool.interruption or not lost:
            raise JobEnded(ending)
        if not self._can_replace(lost):
            raise JobEnded(_without_spare(lost, ending.findings[0]))

    def recover_from_refusal(self, refusal: Report, previous: Set[Member]) -> None:
        """Spares stand in for bad hosts. If the nodes' code or settings differ, the user has to choose."""
        failed = [check for check in refusal.checks if check.status == "fail"]
        at_fault = nodes_at_fault(self._pool.members, refusal)
        is_hosts_fault = bool(failed) and all(SPECS[check.name].finds_bad_hosts for check in failed)
        if not (is_hosts_fault and self._can_replace(at_fault)):
            raise JobEnded(refusal.ending)
        self._replace(at_fault, refusal.findings[0])

    def leave_out(self, member: Member, is_certain: bool) -> str:
        spares = [spare for spare in self._usable_spares() if is_certain or spare not in self._suspects]
        if (spare := next((each for each in spares if _fits(each, member)), None)) is None:
            return ""
        pool = self._pool
        self._spares.remove(spare)
        pool.observers.remove(spare)
        pool.members[pool.members.index(member)] = spare
        spare.place, spare.node = member.place, replace(member.node, host=spare.info.host)
        member.needed = False
        pool.observers.append(member)
        self._leaving.append(member)
        if not is_certain:
            self._spares.append(member)
            self._suspects.add(member)
        return f"The spare {spare.info.host} takes over {name_ranks(spare.node.ranks)}."

    def acquit(self, member: Member) -> None:
        self._suspects.discard(member)

    async def run_attempt(self, attempt: Attempt, run: RunInfo, store: Store, number: int) -> AttemptResult:
        ending = await attempt.run_alongside(self._watch_spares(), store, number)
        lost = self._lost_members()
        if not lost or not (ending.outcome == "host-lost" or follows_from_loss(ending)):
            return AttemptResult(ending)
        loss = ending.findings[0] if ending.outcome == "host-lost" else self._pool.explain_loss(lost)
        if self._can_replace(lost):
            return AttemptResult(JobResult.host_lost(loss), can_replace_lost=True)
        raise JobEnded(_without_spare(lost, loss))

    async def reset(self) -> None:
        leaving, self._leaving = self._leaving, []
        await reset_nodes(self._pool, leaving)

    def _replace(self, members: Collection[Member], cause: Finding) -> None:
        hosts = host_names(member.info.host for member in members)
        outcomes = [self.leave_out(member, is_certain=True) for member in sorted(members, key=node_order)]
        self._warn(host_left_out(hosts, cause, "\n".join(outcomes)))

    def _set_spares_aside(self) -> None:
        pool, count = self._pool, self._rendezvous.working_nodes
        nodes = sorted(pool.members, key=node_order)
        for place, node in enumerate(nodes):
            node.place, node.needed = place, place < count
        pool.members, self._spares = nodes[:count], nodes[count:]
        pool.observers += self._spares

    async def _check_spare(self, spare: Member, run: RunInfo, known: Collection[str]) -> None:
        host = spare.info.host
        if not any(_fits(spare, member) for member in self._pool.members):
            message = f"It would run {spare.info.nproc} ranks in the role {spare.info.role}, as no node does."
            fix = (
                "give a spare the same number of ranks and the same role as the nodes that it is to replace."
            )
            self._reject(spare, Finding("launchers-differ", "error", message, fix))
            return
        try:
            report = await check_admission(self._plan, self._pool, spare, run, grows=False)
        except JobEnded:
            if spare.lost:
                return
            raise
        if report.ending.outcome != "ok":
            if host in hosts_with_bad_devices(report.findings, len(self._pool.members) + 1):
                self._unfit.add(spare)
            self._reject(spare, report.findings[0])
            return
        if any(finding.code in BROKEN for finding in report.findings):
            self._suspects.add(spare)
            self._unfit.add(spare)
        for check in report.checks:
            for finding in check.findings:
                if SPECS[check.name].finds_bad_hosts and finding.code not in known:
                    self._warn(replace(finding, message=f"the spare {host}: {finding.message}", ranks=()))

    def _reject(self, spare: Member, cause: Finding) -> None:
        self._spares.remove(spare)
        self._warn(host_left_out((spare.info.host,), cause, "It was to be a spare, and failed its checks."))

    async def _watch_spares(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            drop_silent_spares(self._spares)
            self._forget_lost_spares()

    def _forget_lost_spares(self) -> None:
        for spare in [spare for spare in self._spares if spare.lost]:
            self._spares.remove(spare)
            if not spare.interruption:
                self._unfit.add(spare)
            message = f"the spare {spare.info.host} left the job: {spare.lost}\nThe ranks are not affected."
            self._warn(Finding("host-left", "warning", message, hosts=(spare.info.host,)))

    def _lost_members(self) -> list[Member]:
        return [member for member in self._pool.members if member.lost]

    def _usable_spares(self) -> list[Member]:
        """Those that answer, with the suspects last."""
        present = (spare for spare in self._spares if not (spare.lost or spare.link.silent))
        awake = (spare for spare in present if spare.missed_beats < _MISSED_BEATS)
        return sorted(awake, key=lambda spare: spare in self._suspects)

    def _can_replace(self, members: Collection[Member]) -> bool:
        spares = self._usable_spares()
        for member in members:
            if (spare := next((each for each in spares if _fits(each, member)), None)) is None:
                return False
            spares.remove(spare)
        return True

    def _say(self, text: str) -> None:
        self._pool.broadcast(Notice(text))


def _fits(spare: Member, member: Member) -> bool:
    return (spare.info.nproc, spare.info.role) == (member.info.nproc, member.info.role)


def _without_spare(lost: Collection[Member], loss: Finding) -> JobResult:
    """How the job ends for want of spares. A launcher that was told to stop says nothing about its host."""
    interruptions = [member.interruption for member in lost if member.interruption]
    if len(interruptions) == len(lost):
        return interruptions[0]
    return JobResult.host_lost(replace(loss, message=f"{loss.message}\nToo few spares are left to go on."))
