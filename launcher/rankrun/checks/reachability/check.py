"""The reachability check as a whole: the mesh test, which is quick, and then the framework's own trial."""

import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from rankrun.checks.reachability.addresses import GLOO_INTERFACE
from rankrun.core.report import JobEnded
from rankrun.protocol.mesh_messages import CloseMesh, Dial, Dialled, MeshOpened, OpenMesh, Target
from rankrun.protocol.messages import Done, NodeInfo, Notice
from rankrun.protocol.pool import AgentPool, Member
from rankrun.runtimes import RUNTIMES
from rankrun.runtimes.detection import doubt
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.ranksets import name_hosts
from rankrun_preflight.reachability import mesh
from rankrun_preflight.reachability.mesh import (
    Attempt,
    MeshEndpoint,
    Pair,
    Transport,
    first_pairs,
    second_pairs,
)
from rankrun_preflight.reachability.mesh_findings import (
    Fault,
    Site,
    loopback_faults,
    network_faults,
    slow_links,
)
from rankrun_preflight.reachability.probe import doubted
from rankrun_preflight.script.facts import ScriptFacts

# The coordinator's part in the mesh test: pairs the hosts, round by round.

# TCP repeats a lost SYN after 1 and 3 s, so the two rounds together outlast an interruption of 5 s.
_FIRST_PATIENCE, _SECOND_PATIENCE = 2.2, 3.2
_REMEASUREMENTS = 3


@dataclass(frozen=True)
class MeshResult:
    """It is `complete` if every host took part and every pair worked."""

    faults: tuple[Fault, ...] = ()
    warnings: tuple[Finding, ...] = ()
    transport: Transport = "unknown"
    complete: bool = False


async def try_mesh(pool: AgentPool) -> MeshResult:
    reached_at = Counter(member.link.own_address for member in pool.members if member.link.leaves_host)
    if not reached_at:
        return MeshResult()
    request = OpenMesh(os.urandom(16).hex(), reached_at.most_common(1)[0][0])
    replies = await pool.ask_all(request, MeshOpened)
    stations = {member: replies[member].station for member in pool.members}
    _announce_cures(pool, stations)
    result = await _test(pool, stations)
    await pool.ask_all(CloseMesh(), Done)
    return result


async def _test(pool: AgentPool, stations: Mapping[Member, MeshEndpoint]) -> MeshResult:
    if len({station.network for station in stations.values() if station.network}) < 2:
        return MeshResult()
    sharing: dict[tuple[str, str], list[Member]] = {}
    for member, station in stations.items():
        sharing.setdefault((station.network, station.address), []).append(member)
    everywhere = {g[0]: Site(stations[g[0]], tuple(member.node for member in g)) for g in sharing.values()}
    faults = loopback_faults(list(everywhere.values()))
    members = [member for member, site in everywhere.items() if site.station.port]
    sites = [everywhere[member] for member in members]
    home = {station.network for member, station in stations.items() if member.arrival.is_coordinator}
    targets = [
        Target(position, site.station.address, site.station.port, site.station.network in home)
        for position, site in enumerate(sites)
    ]
    pairs = first_pairs(len(sites))
    attempts = await _round(pool, members, targets, pairs, _FIRST_PATIENCE)
    attempts += await _round(pool, members, targets, second_pairs(attempts), _SECOND_PATIENCE)
    faults += network_faults(sites, attempts)
    for _ in range(0 if faults else _REMEASUREMENTS):
        # Only the first round's pairs, so that no host gets more partners than it had there.
        attempts += await _round(pool, members, targets, mesh.slow(attempts).keys() & pairs, _FIRST_PATIENCE)
    first = set(pairs)
    return MeshResult(
        tuple(faults),
        () if faults else tuple(slow_links(sites, [a for a in attempts if a.pair in first])),
        transport=next(s.transport for s in stations.values() if s.network),
        complete=len(sites) == len(everywhere) and first <= mesh.working(attempts),
    )


async def _round(
    pool: AgentPool,
    members: Sequence[Member],
    targets: Sequence[Target],
    pairs: Collection[Pair],
    patience: float,
) -> list[Attempt]:
    lists: dict[int, list[Target]] = {}
    for source, target in sorted(pairs):
        lists.setdefault(source, []).append(targets[target])
    requests = {members[source]: Dial(source, tuple(own), patience) for source, own in lists.items()}
    asked, replies = set(pairs), await pool.ask(requests, Dialled)
    return [attempt for reply in replies.values() for attempt in reply.attempts if attempt.pair in asked]


def _announce_cures(pool: AgentPool, stations: Mapping[Member, MeshEndpoint]) -> None:
    if cured := {member.node.host: s.cured_with for member, s in stations.items() if s.cured_with}:
        names = " or ".join(sorted(set(cured.values()))[:3])
        cause = f"the hostname leads to loopback on {name_hosts(cured)}"
        pool.tell_all(Notice(f"{cause}, so the ranks there get {GLOO_INTERFACE}={names}"))


_NAME = "reachability"
# A trial that ends so may have met what the mesh test found.
_SYMPTOMS = ("collective-failed", "collective-timeout")


async def check_reachability(
    pool: AgentPool,
    trial: Callable[[], Awaitable[CheckResult]],
    skip: Collection[str],
    known: CheckResult | None,
) -> CheckResult:
    """`known` is what the nodes have found by themselves."""
    with Guard("the reachability check", unless=JobEnded) as guard:
        return await _check(pool, trial, skip, known)
    return CheckResult.broken(_NAME, guard)


async def _check(
    pool: AgentPool,
    trial: Callable[[], Awaitable[CheckResult]],
    skip: Collection[str],
    known: CheckResult | None,
) -> CheckResult:
    mesh = MeshResult()
    with Guard("the mesh test", unless=JobEnded) as guard:  # the trial still speaks
        mesh = await try_mesh(pool)
    arrivals = [member.arrival for member in pool.members]
    faults = [fault for fault in mesh.faults if fault.finding.code not in skip]
    rest = [
        *(known.findings if known else ()),
        *mesh.warnings,
        *(f.finding for f in mesh.faults if f.finding.code in skip),
    ]
    if certain := [fault.finding for fault in faults if not fault.guess]:
        # The trial could only wait for its deadline.
        reason = _doubt(arrivals, mesh.transport)
        return CheckResult.of(_NAME, [*(doubted(finding, reason) for finding in certain), *rest])
    result = await trial()
    if any(f.code in _SYMPTOMS and f.severity == "error" for f in result.findings):
        rest = [*(fault.finding for fault in faults), *rest]
    elif result.status == "pass":
        # It matters only if the job may yet use a link that the trial did not.
        spared = [f for f in faults if mesh.transport == "nccl" and f.finding.code != "loopback-address"]
        rest += [doubted(fault.finding, "the trial collective worked") for fault in spared]
    else:
        rest += [doubted(fault.finding, fault.guess) for fault in faults]
    if result.status == "unchecked" and mesh.complete:
        result = replace(result, note=f"the hosts reach each other, but {result.note}")
    if rest:
        result = CheckResult.of(_NAME, [*rest, *result.findings], result.note)
    gap = guard.note or (known.note if known and known.status == "unchecked" else "")
    return replace(result, status="unchecked", note=gap) if gap and result.status != "fail" else result


def _doubt(arrivals: Sequence[NodeInfo], backend: str) -> str:
    """Why the job might work without the connections that failed."""
    if len({arrival.runtime for arrival in arrivals}) > 1 or arrivals[0].runtime not in RUNTIMES:
        return "the nodes use different runtimes"
    runtime = arrivals[0].runtime
    for script in (arrival.script for arrival in arrivals):
        if not isinstance(script, ScriptFacts):
            return "the script could not be inspected"
        if reason := doubt(runtime, script, "JAX" if runtime == "jax" else backend, False):
            return reason
    return ""
