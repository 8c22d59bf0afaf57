"""Waits for every node, and gives each its place in the job."""

import math
import re
import signal
import socket
import time
from collections.abc import Sequence

from rankrun.core.plan import Rendezvous
from rankrun.core.report import Ending, JobEnded, Report, Run, new_hash_seed
from rankrun.protocol.connection import ControlConnectionError
from rankrun.protocol.messages import Interrupt, Notice, Verdict
from rankrun.protocol.pool import AgentPool, Member
from rankrun.runs.layout import new_id
from rankrun.runtimes.environment import NodePosition
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import Node, name_hosts
from rankrun_preflight.symmetry import compare

FIRST_NOTICE_SECONDS = 5
NOTICE_SECONDS = 30
# Once the job is known to be wrong, stragglers get this long to arrive and hear why.
_STRAGGLER_SECONDS = 5
_REVIEW_SECONDS = 0.2
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|0\.0\.0\.0|::1?")


async def call_roll(pool: AgentPool, rendezvous: Rendezvous) -> Run:
    """Raises `JobEnded` unless the launchers make up exactly one job."""
    try:
        await _await_everyone(pool, rendezvous)
    finally:
        pool.complete = True
    run = seat(pool.members)
    if findings := differing_flags(pool.members):
        raise JobEnded(Ending.refused(findings))
    return run


def seat(members: list[Member]) -> Run:
    """Puts them in the order of their node ranks."""
    members.sort(key=_seating_order)
    first_rank = 0
    for node_rank, member in enumerate(members):
        member.node = Node(member.arrival.host, node_rank, first_rank, member.arrival.nproc)
        first_rank += member.arrival.nproc
    hosts = name_hosts(member.node.host for member in members)
    return Run(new_id(), int(time.time()), _hash_seed(members), first_rank, len(members), hosts)


def differing_flags(members: Sequence[Member]) -> list[Finding]:
    flags = {member.node: member.arrival.flags for member in members}
    fix = "declare the same flags on every node, for example in one job file."
    return compare.differing_settings(flags, "flags-differ", fix)


def places(members: Sequence[Member], run: Run) -> dict[Member, NodePosition]:
    role_sizes: dict[str, int] = {}
    first_role_ranks = []
    for member in members:
        first_role_ranks.append(role_sizes.get(member.arrival.role, 0))
        role_sizes[member.arrival.role] = first_role_ranks[-1] + member.arrival.nproc
    master_addr = members[0].arrival.local_addr
    if members[0].arrival.least_nnodes and members[0].link.leaves_host:  # the endpoint's host is left out
        master_addr = master_addr or members[0].link.peer_address
    # Node 0 may know itself as localhost, or by a name that only it resolves.
    dialled = [member.arrival.dialled for member in (*members[1:], members[0])]
    shared_addr = master_addr or next((name for name in dialled if not _LOOPBACK.fullmatch(name)), dialled[0])
    hosts = {host: rank for rank, host in enumerate(dict.fromkeys(member.node.host for member in members))}
    return {
        member: NodePosition(
            run,
            member.node,
            first,
            role_sizes[member.arrival.role],
            master_addr,
            shared_addr,
            socket.gethostname(),
            hosts[member.node.host],
            len(hosts),
        )
        for member, first in zip(members, first_role_ranks, strict=True)
    }


async def _await_everyone(pool: AgentPool, rendezvous: Rendezvous) -> None:
    began = time.monotonic()
    next_notice = began + FIRST_NOTICE_SECONDS
    next_review = began
    conflict_since = math.inf
    while len(pool.members) < rendezvous.nnodes:
        if heard := await pool.hear(next_review):
            if isinstance(heard[1], Interrupt | ControlConnectionError):
                _let_go(pool, heard[0], heard[1])
            continue
        now = time.monotonic()
        next_review = now + _REVIEW_SECONDS
        conflict_since = min(conflict_since, now) if conflicts(pool.members) else math.inf
        # The least patient launcher sets the deadline for all.
        if now >= min(
            conflict_since + _STRAGGLER_SECONDS, *(m.arrived_at + m.arrival.patience for m in pool.members)
        ):
            break
        if now >= next_notice and conflict_since == math.inf:
            absent = compare.describe_absent(_claims(pool.members), rendezvous.nnodes, rendezvous.names)
            aside = f"; {rendezvous.advice}" * (bool(rendezvous.advice) and now < began + NOTICE_SECONDS)
            pool.tell_all(Notice(f"waiting for {absent} to join at {rendezvous.endpoint}{aside}"))
            next_notice = now + NOTICE_SECONDS
    if findings := conflicts(pool.members):
        raise JobEnded(Ending.refused(findings))
    if len(pool.members) < rendezvous.nnodes:
        waited = time.monotonic() - began
        finding = compare.missing_hosts(
            _claims(pool.members),
            rendezvous.nnodes,
            rendezvous.endpoint,
            waited,
            rendezvous.names,
            rendezvous.advice,
        )
        raise JobEnded(Ending.host_lost(finding))
    if len(pool.members) > rendezvous.nnodes:  # several arrived at once
        pool.members.sort(key=lambda member: (not member.arrival.is_coordinator, member.arrived_at))
        while len(pool.members) > rendezvous.nnodes:
            extra = pool.members.pop()
            extra.needed = False
            finding = compare.surplus_host(extra.arrival.host, rendezvous.nnodes)
            extra.link.send(Verdict(Report(Ending.refused([finding]), ())))


def _let_go(pool: AgentPool, member: Member, reason: Interrupt | ControlConnectionError) -> None:
    """A launcher that leaves before the job has formed may be started again."""
    ending = Ending.interrupted(getattr(reason, "signum", signal.SIGHUP), member.arrival.host)
    if member.arrival.is_coordinator:
        raise JobEnded(ending)
    if isinstance(reason, Interrupt):
        member.link.send(Verdict(Report(ending, ())))
    member.needed = False
    if member in pool.members:
        pool.members.remove(member)


def _claims(members: Sequence[Member]) -> list[compare.Claim]:
    return [(member.arrival.host, member.arrival.node_rank) for member in members]


def conflicts(members: Sequence[Member]) -> list[Finding]:
    if duplicates := compare.duplicate_node_ranks(_claims(members)):
        return duplicates
    settings = {}
    for position, member in enumerate(members):
        arrival = member.arrival
        # The position keeps apart launchers that share a host and have no node rank yet.
        node = Node(arrival.host, position if arrival.node_rank is None else arrival.node_rank, position, 0)
        settings[node] = {
            "--nnodes": f"{arrival.least_nnodes}:" * bool(arrival.least_nnodes) + str(arrival.nnodes),
            "--rdzv-backend": "c10d" if arrival.node_rank is None else "static",
            "the subcommand": "check" if arrival.check_only else "run",
        }
    return compare.differing_settings(settings, "launchers-differ", "give every launcher the same value.")


def _seating_order(member: Member) -> tuple[object, ...]:
    """Without node ranks, the endpoint's host comes first: every node is known to reach it."""
    arrival = member.arrival
    name = re.sub(r"[0-9]+", lambda number: number[0].zfill(12), arrival.host)
    return arrival.node_rank or 0, not arrival.is_coordinator, name, arrival.pid


def _hash_seed(members: Sequence[Member]) -> int | None:
    """A seed that the user set on one node serves the others; "random" is their choice too."""
    chosen = next((member.arrival.hash_seed for member in members if member.arrival.hash_seed), None)
    if chosen is None:
        return new_hash_seed()
    return int(chosen) if re.fullmatch(r"[0-9]{1,10}", chosen) else None


# What a coordinator and a driver both say of a host that the job does without.


def left_out(hosts: tuple[str, ...], cause: Finding) -> Finding:
    message = f"going on without {name_hosts(hosts)} ({cause.code})\n{cause.message}"
    return Finding("host-left-out", "warning", message, cause.fix, hosts=hosts)
