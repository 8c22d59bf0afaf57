"""The membership of an elastic job (--nnodes MIN:MAX), whose nodes may join and leave while it runs.

A node is in one of four states. It starts out *waiting*, and becomes a *member* when the job next gathers.
If it is bad or fails a check it is *left out*, and if it is lost or interrupted it has *left*. While the
ranks run, a waiting node must pass the admission checks before the job is restarted for it.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Set

from rankrun.core.plan import Elasticity, Plan
from rankrun.core.report import JobEnded, JobResult, Report, RunInfo
from rankrun.job.admission import check_admission
from rankrun.job.attempt import Attempt
from rankrun.job.membership import (
    FIRST_NOTICE_SECONDS,
    NOTICE_SECONDS,
    AttemptResult,
    NodeGroup,
    conflicts,
    follows_from_loss,
    host_left_out,
    nodes_at_fault,
    reset_nodes,
)
from rankrun.protocol.messages import Notice, Verdict
from rankrun.protocol.pool import AgentPool, Member
from rankrun.runtimes.environment import Store
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard, debug
from rankrun_preflight.ranksets import host_names, name_hosts

_POLL_SECONDS = 0.1
# When a host goes down, its ranks may die a moment before its launcher does.
_HOST_LOSS_SECONDS = 2.0
_LOSSES_SHOWN = 4
_OK = JobResult("ok", 0)


class ElasticGroup(NodeGroup):
    """Between MIN and MAX nodes. `warn` reports each node that leaves or is left out."""

    def __init__(
        self, plan: Plan, elasticity: Elasticity, pool: AgentPool, warn: Callable[[Finding], None]
    ) -> None:
        self._plan, self._elasticity, self._pool, self._warn = plan, elasticity, pool, warn
        self._min_nodes, self._max_nodes = elasticity.min_nodes, plan.rendezvous.nnodes
        self._coordinator = next(member for member in pool.members if member.info.is_coordinator)
        self._reviewed: set[Member] = set()
        self._suspects: list[Member] = []  # left out, but taken back if the job cannot do without them
        self._leaving: list[Member] = []  # the observers that have not been reset yet
        self._losses: list[Finding] = []  # since the ranks were last started
        # How long the next `gather` waits for more nodes once it has the minimum.
        self._last_call = elasticity.last_call
        pool.is_formed = True
        pool.waiting += [member for member in pool.members if member is not self._coordinator]
        pool.members = [self._coordinator]
        for member in self._all_nodes:
            member.needed = False

    @property
    def _all_nodes(self) -> list[Member]:
        return [*self._pool.members, *self._pool.waiting]

    @property
    def _free_places(self) -> int:
        return self._max_nodes - len(self._pool.members)

    def _has_lost_member(self) -> bool:
        return any(member.lost for member in self._pool.members)

    # Between attempts.

    async def gather(self, previous: Set[Member]) -> None:
        pool = self._pool
        while True:
            await self._wait_for_nodes()
            free = self._free_places
            pool.members, pool.waiting = [*pool.members, *pool.waiting[:free]], pool.waiting[free:]
            if previous and not previous >= set(pool.members):
                await self.reset()  # a new node may be in the middle of its admission checks
            if len(pool.members) >= self._min_nodes and not self._has_lost_member():
                self._last_call = 0
                return
            self._wait_for_replacements()
            await self.reset()

    def recover_from_loss(self, ending: JobResult) -> None:
        if ending.outcome != "host-lost" or self._pool.interruption:
            raise JobEnded(ending)
        self._wait_for_replacements()

    def recover_from_refusal(self, refusal: Report, previous: Set[Member]) -> None:
        members = set(self._pool.members)
        at_fault, new = nodes_at_fault(self._pool.members, refusal), members - previous
        if not new and self._take_back(self._suspects):
            return
        if previous and new:  # the job has worked without the new nodes
            self._refuse(at_fault & new or new, refusal)
        elif at_fault != members and len(self._all_nodes) - len(at_fault) >= self._min_nodes:
            self._refuse(at_fault, refusal)
        elif previous:
            cause = refusal.findings[0]
            message = f"the job cannot go on with the nodes that are left ({cause.code})\n{cause.message}"
            gone = tuple(sorted({member.info.host for member in previous - members}))
            fix = "raise the minimum of --nnodes, and run the job again."
            raise JobEnded(JobResult.host_lost(Finding("host-lost", "error", message, fix, hosts=gone)))
        else:
            raise JobEnded(refusal.ending)

    async def reset(self) -> None:
        self._drop_lost_members()
        leaving, self._leaving = self._leaving, []
        await reset_nodes(self._pool, leaving)

    def leave_out(self, member: Member, is_certain: bool) -> str:
        remaining = len([node for node in self._all_nodes if not node.lost and node is not member])
        if remaining < self._min_nodes:
            return ""
        message = f"{member.info.host} has a fault, so the job goes on without it"
        finding = Finding("host-left-out", "warning", message, hosts=(member.info.host,))
        self._remove([member], Report(JobResult("failed", 1, (finding,)), ()) if is_certain else None)
        if not is_certain:
            self._suspects.append(member)
        return f"The job has {remaining} {'node' if remaining == 1 else 'nodes'} left."

    def acquit(self, member: Member) -> None:
        self._take_back([member])

    def _wait_for_replacements(self) -> None:
        """Gives the next `gather` a full last call, unless no node can join any more."""
        self._last_call = self._elasticity.last_call if self._elasticity.is_open else 0

    async def _wait_for_nodes(self) -> None:
        """Returns when the job has its maximum, or has had its minimum throughout the last call."""
        enough_since = short_since = math.inf
        next_notice = time.monotonic() + FIRST_NOTICE_SECONDS
        while True:
            self._drop_lost_members()
            self._review_waiting()
            if len(self._all_nodes) < self._min_nodes:
                self._take_back(self._suspects)
            now, count = time.monotonic(), len(self._all_nodes)
            if count >= self._min_nodes:
                enough_since, short_since = min(enough_since, now), math.inf
                if count >= self._max_nodes or now >= enough_since + self._last_call:
                    return
            else:
                enough_since, short_since = math.inf, min(short_since, now)
                is_hopeless = bool(self._losses) and not self._elasticity.is_open
                if is_hopeless or now >= short_since + self._plan.rendezvous.join_timeout:
                    raise JobEnded(JobResult.host_lost(self._too_few_nodes(now - short_since)))
            if now >= next_notice:
                self._announce_wait(enough_since + self._last_call - now)
                next_notice = now + NOTICE_SECONDS
            await self._pool.sleep(_POLL_SECONDS)

    def _review_waiting(self) -> None:
        """Forgets waiting nodes that are gone, and rejects those whose options conflict with the job's."""
        self._pool.waiting = [member for member in self._pool.waiting if not member.lost]
        for index, member in enumerate(list(self._pool.waiting)):
            if member not in self._reviewed:
                self._reviewed.add(member)
                if findings := conflicts([self._coordinator, member]):
                    self._refuse([member], Report(JobResult.refused(findings), ()))
                elif index >= self._free_places:
                    member.link.send(Notice("the job is full; this node stands by to replace another"))

    def _refuse(self, members: Collection[Member], refusal: Report) -> None:
        self._remove(members, refusal)
        self._warn(host_left_out(host_names(member.info.host for member in members), refusal.findings[0]))

    def _remove(self, members: Collection[Member], verdict: Report | None) -> None:
        """The nodes exit with the `verdict`. Without one they stay as observers, as the coordinator must."""
        pool = self._pool
        pool.members = [member for member in pool.members if member not in members]
        pool.waiting = [member for member in pool.waiting if member not in members]
        for member in members:
            member.needed = False
            if verdict and member is not self._coordinator:
                member.link.send(Verdict(verdict))
                continue
            pool.observers.append(member)
            self._leaving.append(member)
            role = "coordinates the job and must stay" if member is self._coordinator else "stays in reserve"
            member.link.send(Notice(f"no ranks run here; this launcher {role}"))

    def _take_back(self, suspects: Collection[Member]) -> bool:
        """Makes nodes that were left out on suspicion members again. Returns whether there were any."""
        returning = [member for member in suspects if member in self._suspects and not member.lost]
        returning = returning[: self._free_places]
        for member in returning:
            self._suspects.remove(member)
            self._pool.observers.remove(member)
            self._pool.members.append(member)
        return bool(returning)

    def _drop_lost_members(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for member in self._pool.members:
            if member.lost:
                by_reason.setdefault(member.lost, []).append(member.info.host)
        self._pool.members = [member for member in self._pool.members if not member.lost]
        for reason, hosts in by_reason.items():
            message = f"{name_hosts(hosts)} left the job: {reason}"
            self._losses.append(Finding("host-left", "warning", message, hosts=host_names(hosts)))
            self._warn(self._losses[-1])

    def _announce_wait(self, seconds_left: float) -> None:
        count = len(self._all_nodes)
        if count < self._min_nodes:
            text = f"the job needs {self._min_nodes} nodes, and has {count}; waiting for more to join"
        else:
            wait = f"{seconds_left:.0f} s more (last_call_timeout)"
            text = f"the job takes up to {self._max_nodes} nodes, and has {count}; waiting {wait}"
        for member in (*self._all_nodes, *self._pool.observers):
            member.link.send(Notice(text))

    def _too_few_nodes(self, waited: float) -> Finding:
        present = name_hosts(member.info.host for member in self._all_nodes) or "none"
        headline = f"the job needs {self._min_nodes} nodes, and has {len(self._all_nodes)} ({present})"
        if self._elasticity.is_open:
            headline += f" after {waited:.0f} s"
        message = "\n".join([headline, *(loss.message for loss in self._losses[-_LOSSES_SHOWN:])])
        fix = "start rankrun on more nodes, or lower the minimum of --nnodes, or raise --join-timeout."
        if hosts := host_names(host for loss in self._losses for host in loss.hosts):
            return Finding("host-lost", "error", message, fix, hosts=hosts)
        return Finding("host-missing", "error", message, fix)

    # During an attempt.

    async def run_attempt(self, attempt: Attempt, run: RunInfo, store: Store, number: int) -> AttemptResult:
        self._losses.clear()
        ending = await attempt.run_alongside(self._admit_nodes(attempt, run), store, number)
        result = await self._classify(ending, attempt, run)
        if self._has_lost_member():
            self._wait_for_replacements()
        return result

    async def _classify(self, ending: JobResult, attempt: Attempt, run: RunInfo) -> AttemptResult:
        """Decides whether the attempt ended because the nodes changed."""
        is_secondary = follows_from_loss(ending)
        if ending.may_not_recur or is_secondary:
            may_lose_host = run.nnodes > 1 and not ending.is_timeout
            await self._pool.wait_until(self._has_lost_member, _HOST_LOSS_SECONDS if may_lose_host else 0)
            if self._has_lost_member():  # an error that only follows from the loss is not worth reporting
                return AttemptResult(_OK if is_secondary else ending, nodes_changed=True, loss=self._loss())
        if ending.outcome == "host-lost" or (ending.outcome == "ok" and attempt.is_cancelled):
            return AttemptResult(_OK, nodes_changed=True, loss=self._loss())
        return AttemptResult(ending)

    def _loss(self) -> Finding | None:
        lost = [member for member in self._pool.members if member.lost]
        return self._pool.explain_loss(lost) if lost else None

    async def _admit_nodes(self, attempt: Attempt, run: RunInfo) -> None:
        """Checks the waiting nodes one by one, and cancels the attempt when it is time to take them in.

        The last call passes while the job trains. This runs until it is cancelled.
        """
        admitted: set[Member] = set()
        admitted_since = math.inf
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._review_waiting()
            candidates = self._pool.waiting[: self._free_places]
            admitted.intersection_update(candidates)
            now = time.monotonic()
            admitted_since = min(admitted_since, now) if admitted else math.inf
            if unchecked := [member for member in candidates if member not in admitted]:
                if await self._admit(unchecked[0], run):
                    admitted.add(unchecked[0])
            elif admitted:
                is_full = len(admitted) == self._free_places
                if is_full or now >= admitted_since + self._elasticity.last_call:
                    attempt.cancel()

    async def _admit(self, node: Member, run: RunInfo) -> bool:
        """Returns whether the node may join. One that fails its checks is left out."""
        node.link.send(Notice("the job is running; this node is checked before it joins"))
        with Guard("the check of a joining node") as guard:
            try:
                report = await check_admission(self._plan, self._pool, node, run, grows=True)
            except JobEnded as ended:  # one of the nodes involved was lost
                debug(f"the admission checks of {node.info.host} were cut short: {ended}")
                return False
            if report.ending.outcome != "ok":
                self._refuse([node], report)
            return report.ending.outcome == "ok"
        node.link.send(Notice(f"this node will be checked at the restart, since {guard.note}"))
        return True
