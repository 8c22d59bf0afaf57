"""Which nodes make up a job, and which ranks each of them runs."""

import math
import re
import signal
import socket
import time
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from rankrun.checks import SPECS
from rankrun.core.plan import Rendezvous
from rankrun.core.report import JobEnded, JobResult, Report, RunInfo, new_hash_seed
from rankrun.protocol.connection import ControlConnectionError
from rankrun.protocol.messages import Interrupt, Notice, Reset, ResetDone, Verdict
from rankrun.protocol.pool import AgentPool, Member
from rankrun.runs.layout import new_run_id
from rankrun.runtimes.environment import NodePosition, Store
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import Node, name_hosts
from rankrun_preflight.symmetry import (
    describe_absent,
    differing_settings,
    duplicate_node_ranks,
    missing_hosts,
    surplus_host,
)

if TYPE_CHECKING:  # a driver imports this module, and has no use for the watch
    from rankrun.job.attempt import Attempt

# When to say first, and how often to repeat, that the job is waiting for nodes.
FIRST_NOTICE_SECONDS = 5
NOTICE_SECONDS = 30
# Once the launchers are known to conflict, late ones get this long to join and hear why.
_CONFLICT_GRACE_SECONDS = 5
# Once enough nodes have joined to run the ranks, late spares get this long.
_LATE_SPARE_SECONDS = 30
_POLL_SECONDS = 0.2
# What the surviving ranks fail with when a host is lost.
_SECONDARY_ERRORS = ("peer-lost", "rank-left-early", "collective-skipped")
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|0\.0\.0\.0|::1?")


@dataclass(frozen=True)
class AttemptResult:
    """How an attempt ended. If the `nodes_changed`, the job restarts without counting a failure.

    `loss` then names the nodes that went away, if any did. If spares `can_replace_lost` nodes, their loss
    counts as a failure like any other.
    """

    ending: JobResult
    nodes_changed: bool = False
    loss: Finding | None = None
    can_replace_lost: bool = False


class NodeGroup(Protocol):
    """Decides which agents are the pool's members. Any method may raise `JobEnded` to end the job.

    `previous` holds the members of the latest attempt, and is empty before the first.
    """

    async def gather(self, previous: Set[Member]) -> None:
        """Waits until there are enough members for an attempt."""

    async def check_reserve(self, run: RunInfo, warnings: Sequence[Finding]) -> None:
        """Checks any spares, once the members have passed with these warnings. It may change the members."""
        return

    def unfit_spares(self) -> Set[str]:
        """The hosts without ranks that were lost, or whose checks found a hardware fault."""
        return frozenset()

    def leave_out(self, member: Member, is_certain: bool) -> str:
        """Takes a bad member out of the job. Returns a sentence on how the job goes on, or "" if it cannot.

        Unless the fault `is_certain`, the node stays in reserve.
        """
        return ""

    def acquit(self, member: Member) -> None:
        """A node that was left out on suspicion has turned out not to be at fault."""
        return

    def recover_from_loss(self, ending: JobResult) -> None:
        """Returns if the job can gather again after this ending cut its preflight short."""

    def recover_from_refusal(self, refusal: Report, previous: Set[Member]) -> None:
        """Returns if the job can gather again without the nodes that failed a check."""

    async def run_attempt(self, attempt: "Attempt", run: RunInfo, store: Store, number: int) -> AttemptResult:
        """Runs the attempt until it ends or the nodes change."""

    async def reset(self) -> None:
        """Makes the members ready to be gathered again."""


class FixedGroup(NodeGroup):
    """Exactly --nnodes nodes. The job ends if any of them is lost or refused."""

    def __init__(self, rendezvous: Rendezvous, pool: AgentPool) -> None:
        self._rendezvous, self._pool = rendezvous, pool

    async def gather(self, previous: Set[Member]) -> None:
        if self._pool.is_formed:
            return
        began = time.monotonic()
        try:
            await self._wait_for_nodes(began)
        finally:
            self._pool.is_formed = True
        members, rendezvous = self._pool.members, self._rendezvous
        if findings := conflicts(members):
            raise JobEnded(JobResult.refused(findings))
        if len(members) < rendezvous.nodes_with_ranks:
            finding = missing_hosts(
                _claims(members),
                rendezvous.nnodes,
                rendezvous.endpoint,
                time.monotonic() - began,
                rendezvous.names,
                rendezvous.advice,
            )
            raise JobEnded(JobResult.host_lost(finding))
        if len(members) > rendezvous.nnodes:  # several joined at the same moment
            self._reject_surplus()

    def recover_from_loss(self, ending: JobResult) -> None:
        raise JobEnded(ending)

    def recover_from_refusal(self, refusal: Report, previous: Set[Member]) -> None:
        raise JobEnded(refusal.ending)

    async def run_attempt(self, attempt: "Attempt", run: RunInfo, store: Store, number: int) -> AttemptResult:
        return AttemptResult(await attempt.run(store, number))

    async def reset(self) -> None:
        """There is nothing to do: an attempt that fails has already stopped its ranks."""

    async def _wait_for_nodes(self, began: float) -> None:
        """Returns when all nodes have joined, or when waiting longer is pointless."""
        pool = self._pool
        next_notice, next_poll, conflict_since = began + FIRST_NOTICE_SECONDS, began, math.inf
        enough_since = math.inf
        while len(pool.members) < self._rendezvous.nnodes:
            if received := await pool.receive(next_poll):
                member, message = received
                if isinstance(message, Interrupt | ControlConnectionError):
                    self._remove(member, message)
                continue
            now = time.monotonic()
            next_poll = now + _POLL_SECONDS
            conflict_since = min(conflict_since, now) if conflicts(pool.members) else math.inf
            has_enough = len(pool.members) >= self._rendezvous.nodes_with_ranks
            enough_since = min(enough_since, now) if has_enough else math.inf
            # The earliest --join-timeout of any launcher applies to all.
            deadline = min(member.joined_at + member.info.join_seconds_left for member in pool.members)
            if now >= min(
                deadline, conflict_since + _CONFLICT_GRACE_SECONDS, enough_since + _LATE_SPARE_SECONDS
            ):
                return
            if now >= next_notice and conflict_since == math.inf:
                self._announce_wait(with_advice=now < began + NOTICE_SECONDS)
                next_notice = now + NOTICE_SECONDS

    def _announce_wait(self, with_advice: bool) -> None:
        rendezvous = self._rendezvous
        absent = describe_absent(_claims(self._pool.members), rendezvous.nnodes, rendezvous.names)
        text = f"waiting for {absent} to join at {rendezvous.endpoint}"
        if with_advice and rendezvous.advice:
            text += f"; {rendezvous.advice}"
        self._pool.broadcast(Notice(text))

    def _remove(self, member: Member, reason: Interrupt | ControlConnectionError) -> None:
        """Forgets a launcher that left before the job formed, so that it can be started again."""
        ending = JobResult.interrupted(getattr(reason, "signum", signal.SIGHUP), member.info.host)
        if member.info.is_coordinator:
            raise JobEnded(ending)
        if isinstance(reason, Interrupt):
            member.link.send(Verdict(Report(ending, ())))
        member.needed = False
        if member in self._pool.members:
            self._pool.members.remove(member)

    def _reject_surplus(self) -> None:
        members, nnodes = self._pool.members, self._rendezvous.nnodes
        members.sort(key=lambda member: (not member.info.is_coordinator, member.joined_at))
        while len(members) > nnodes:
            extra = members.pop()
            extra.needed = False
            finding = surplus_host(extra.info.host, nnodes)
            extra.link.send(Verdict(Report(JobResult.refused([finding]), ())))


def conflicts(members: Sequence[Member]) -> list[Finding]:
    """The reasons why these launchers cannot belong to one job."""
    if duplicates := duplicate_node_ranks(_claims(members)):
        return duplicates
    settings = {}
    for index, member in enumerate(members):
        info = member.info
        # The index tells apart launchers that share a host and have no node rank yet.
        node = Node(info.host, index if info.node_rank is None else info.node_rank, index, 0)
        nnodes = info.working_nodes or info.nnodes
        settings[node] = {
            "--nnodes": f"{info.min_nnodes}:{nnodes}" if info.min_nnodes else str(nnodes),
            "--spare-nodes": str(info.nnodes - nnodes),
            "--rdzv-backend": "c10d" if info.node_rank is None else "static",
            "the subcommand": "check" if info.check_only else "run",
        }
    return differing_settings(settings, "launchers-differ", "give every launcher the same value.")


def _claims(members: Sequence[Member]) -> list[tuple[str, int | None]]:
    return [(member.info.host, member.info.node_rank) for member in members]


def differing_flags(members: Sequence[Member]) -> list[Finding]:
    flags = {member.node: member.info.flags for member in members}
    fix = "declare the same flags on every node, for example in one job file."
    return differing_settings(flags, "flags-differ", fix)


def host_left_out(hosts: tuple[str, ...], cause: Finding, outcome: str = "") -> Finding:
    """The warning that a job continues without these hosts. `outcome` is a sentence that says how."""
    message = f"going on without {name_hosts(hosts)} ({cause.code})\n{cause.message}\n\n{outcome}".rstrip()
    return Finding("host-left-out", "warning", message, cause.fix, hosts=hosts)


def follows_from_loss(ending: JobResult) -> bool:
    """Whether this is how the ranks of other nodes end when a node goes away."""
    return bool(ending.findings) and ending.findings[0].code in _SECONDARY_ERRORS


def nodes_named(members: Sequence[Member], finding: Finding) -> list[Member]:
    """The members at fault in a finding. Launchers may share a host, so its ranks count before its hosts."""
    ranks = set(finding.ranks)
    by_host = [member for member in members if member.node.host in finding.hosts]
    # Ranks that the job has spawned have other numbers than those of their node.
    return [member for member in by_host or members if not ranks.isdisjoint(member.node.ranks)] or by_host


def nodes_at_fault(members: Sequence[Member], refusal: Report) -> set[Member]:
    """The members without which the job might pass its checks."""
    if any(check.status == "fail" and SPECS[check.name].subject == "script" for check in refusal.checks):
        return set(members)
    errors = (finding for finding in refusal.findings if finding.severity == "error")
    return {member for error in errors for member in nodes_named(members, error) or members}


async def reset_nodes(pool: AgentPool, former: Iterable[Member]) -> None:
    """Stops whatever the members and these `former` ones do. Nothing that they sent is handled afterwards."""
    pool.on_message = lambda member, message: None
    for member in pool.members:
        member.needed = False
    await pool.ask({node: Reset() for node in (*pool.members, *former) if not node.lost}, ResetDone)


def assign_ranks(members: list[Member], earlier: RunInfo | None) -> RunInfo:
    """Sorts the members by node rank, and numbers their ranks. An `earlier` run keeps its identity."""
    members.sort(key=node_order)
    world_size = 0
    for node_rank, member in enumerate(members):
        member.node = Node(member.info.host, node_rank, world_size, member.info.nproc)
        world_size += member.info.nproc
    hosts = name_hosts(member.node.host for member in members)
    run = earlier or RunInfo(new_run_id(), int(time.time()), new_hash_seed(), world_size, len(members), hosts)
    # A PYTHONHASHSEED that the user set on one node applies to all, even to those that ran with another.
    # A value that is not a number, such as "random", is also the user's choice.
    if chosen := next((member.info.hash_seed for member in members if member.info.hash_seed), None):
        run = replace(run, hash_seed=int(chosen) if re.fullmatch(r"[0-9]{1,10}", chosen) else None)
    job_id = run.job_id or next((member.info.job_id for member in members if member.info.job_id), run.id)
    return replace(run, world_size=world_size, nnodes=len(members), hosts=hosts, job_id=job_id)


def node_order(member: Member) -> tuple[object, ...]:
    """Without node ranks, the coordinator's host comes first, since every node is known to reach it."""
    info = member.info
    natural_name = re.sub(r"[0-9]+", lambda number: number[0].zfill(12), info.host)
    return member.place, info.node_rank or 0, not info.is_coordinator, natural_name, info.pid


def node_positions(members: Sequence[Member], run: RunInfo) -> dict[Member, NodePosition]:
    """What each node needs to know to set its ranks' environment variables."""
    role_sizes: Counter[str] = Counter()
    first_role_ranks = {}
    for member in members:
        first_role_ranks[member] = role_sizes[member.info.role]
        role_sizes[member.info.role] += member.info.nproc
    first = members[0]
    master_addr = first.info.local_addr
    if first.info.has_changing_nodes and first.link.leaves_host:  # the coordinator's own node was left out
        master_addr = master_addr or first.link.peer_address
    # Node 0 may know itself as localhost, or by a name that only it resolves, so its own name comes last.
    names = [member.info.rendezvous_host for member in (*members[1:], first)]
    shared_addr = master_addr or next((name for name in names if not _LOOPBACK.fullmatch(name)), names[0])
    host_ranks = {host: rank for rank, host in enumerate(dict.fromkeys(m.node.host for m in members))}
    working_hosts = tuple(member.node.host for member in members) if first.info.working_nodes else ()
    own_host = socket.gethostname()
    return {
        member: NodePosition(
            run,
            member.node,
            first_role_ranks[member],
            role_sizes[member.info.role],
            master_addr,
            shared_addr,
            own_host,
            host_ranks[member.node.host],
            len(host_ranks),
            working_hosts,
        )
        for member in members
    }
