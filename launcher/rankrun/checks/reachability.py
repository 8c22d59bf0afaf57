"""The reachability check: whether the ranks will be able to communicate.

It has three steps. Each node looks for an HTTP proxy in the way. The mesh test (mesh.py) quickly tries plain
TCP between the hosts. The probe then runs a real collective through the job's own framework.
The modules of the first two steps are imported only by a job that needs them.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, get_args

from rankrun.checks import ALL_CHECKS
from rankrun.checks.base import (
    AgentContext,
    Check,
    CoordinatorContext,
    HostFault,
    NodeResults,
    merge_node_results,
)
from rankrun.core.report import JobEnded
from rankrun.protocol.messages import Assign, Assigned, Done, NodeInfo
from rankrun.protocol.pool import Member, NodeFault
from rankrun.runtimes import RUNTIMES
from rankrun.runtimes.detection import why_job_may_still_work
from rankrun.runtimes.environment import Store, changes_for_rank
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.guard import Guard, debug
from rankrun_preflight.ranksets import Node, name_nodes
from rankrun_preflight.reachability import (
    ProbeState,
    check_reachability,
    downgraded,
)
from rankrun_preflight.script import ScriptFacts

if TYPE_CHECKING:
    from rankrun.checks.mesh import MeshAgent, MeshRequest, MeshResult
    from rankrun_preflight.reachability import MeshFault

NAME = "reachability"
_PROBE_SECONDS, _PROBE_SECONDS_PER_RANK = 20, 0.25
# On first use NCCL sets up its rings and XLA compiles, which takes minutes on some clusters.
_SLOW_PROBE_SECONDS = 180
_FURTHER_ERRORS_SECONDS = 0.5
# A probe that ends with one of these may have run into what the mesh test found.
_NETWORK_SYMPTOMS = ("collective-failed", "collective-timeout")


@dataclass(frozen=True)
class LoadFramework:
    """Waits for the framework to be imported. The reply is `Done`, as for the other two."""


@dataclass(frozen=True)
class StartProbe:
    """Starts the probe's ranks. Their progress arrives as updates of type `ProbeState`."""

    store: Store


@dataclass(frozen=True)
class EndProbe:
    """The reply comes once the probe's devices are free. With `release`, its ranks free them cleanly."""

    release: bool = False


_ProbeRequest = LoadFramework | StartProbe | EndProbe


class ReachabilityCheck(Check):
    requests = get_args(_ProbeRequest)
    needs_node_facts = False  # `NodeInfo.why_no_probe` says if the probe lacks any

    def __init__(self) -> None:
        self._mesh_agent: MeshAgent | None = None

    async def run_on_node(self, node: AgentContext) -> CheckResult:
        return CheckResult.of(NAME, _find_proxies(node))

    async def run_on_coordinator(self, job: CoordinatorContext, node_results: NodeResults) -> CheckResult:
        # The first two steps have their own guards, so that the probe still runs if one of them breaks.
        proxies = CheckResult.attempt(NAME, lambda: merge_node_results(node_results))
        mesh = None
        with Guard("the mesh test", unless=JobEnded) as guard:
            mesh = await run_mesh_test(job)
        faults, others = [], list(proxies.findings)
        if mesh:
            faults = [fault for fault in mesh.faults if fault.finding.code not in job.skip]
            skipped = [fault.finding for fault in mesh.faults if fault.finding.code in job.skip]
            others += [*mesh.warnings, *skipped]
        certain = [fault.finding for fault in faults if not fault.caveat]
        if mesh and certain:
            # There is no point in the probe, which could only time out.
            reason = _why_job_may_work([member.info for member in job.members], mesh.transport)
            return CheckResult.of(NAME, [*(downgraded(finding, reason) for finding in certain), *others])
        result = await (_probe_new_node(job) if job.occasion == "admission" else _Probe(job).run())
        result = _with_mesh_result(result, mesh, faults, others)
        not_checked = guard.note or (proxies.note if proxies.status == "unchecked" else "")
        if not_checked and result.status != "fail":
            return replace(result, status="unchecked", note=not_checked)
        return result

    async def recheck(self, job: CoordinatorContext) -> Sequence[HostFault]:
        """Repeats the mesh test where it once passed. The network may heal, so its faults are warnings."""
        with job.pool.subset([member for member in job.members if member.passed_mesh_test]) as pool:
            mesh = await run_mesh_test(replace(job, pool=pool)) if len(pool.members) > 1 else None
        faults = []
        for fault in mesh.faults if mesh else ():
            finding, ranks = replace(fault.finding, severity="warning"), set(fault.finding.ranks)
            named = [member for member in job.members if not ranks.isdisjoint(member.node.ranks)]
            # A link between two hosts may be broken at either end, or in between.
            faults.append(HostFault(finding, named if len(finding.hosts) == 1 else (), not fault.caveat))
        return faults

    def request_type(self, name: str) -> type:
        """The mesh test's requests are accepted too. Listing them in `requests` would import it."""
        if any(kind.__name__ == name for kind in self.requests):
            return super().request_type(name)
        from rankrun.checks.mesh import MeshRequest

        mesh_requests: tuple[type, ...] = get_args(MeshRequest)
        return {kind.__name__: kind for kind in mesh_requests}[name]

    async def answer(self, request: "_ProbeRequest | MeshRequest", node: AgentContext) -> object:
        match request:
            case LoadFramework():
                return Done(await node.probe_manager.load())
            case StartProbe(store):
                node.probe_manager.start_probe(node.position, store, node.env_overrides, node.send_update)
                return Done()
            case EndProbe(release):
                await node.probe_manager.end_probe(node.position.node.node_rank == 0, release)
                return Done()
            case _:
                from rankrun.checks.mesh import MeshAgent

                self._mesh_agent = self._mesh_agent or MeshAgent()
                return await self._mesh_agent.answer(request, node)

    def close(self) -> None:
        if self._mesh_agent:
            self._mesh_agent.close()


async def run_mesh_test(job: CoordinatorContext) -> "MeshResult | None":
    """Returns None if the whole job is on one host."""
    if not any(member.link.leaves_host for member in job.members):
        return None
    from rankrun.checks import mesh

    return await mesh.coordinate(job)


def _find_proxies(node: AgentContext) -> Collection[Finding]:
    """Looks for a proxy that JAX's gRPC would use even with the exemption that rankrun adds."""
    plan, context = node.plan, node.facts.context
    if not context.framework.connects_through_grpc(context):
        return []
    from rankrun_preflight.reachability import proxy_findings

    environ = {**plan.environment, **changes_for_rank(plan, context, node.position, Store(0, False, 0), 0, 0)}
    return proxy_findings({name: value for name, value in environ.items() if value is not None})


def _why_job_may_work(infos: Sequence[NodeInfo], transport: str) -> str:
    """Why the job might work without the connections that failed, or "" if it cannot."""
    if len({info.runtime for info in infos}) > 1 or infos[0].runtime not in RUNTIMES:
        return "the nodes use different runtimes"
    runtime = infos[0].runtime
    backend = RUNTIMES[runtime].probe_backend or transport
    for info in infos:
        if not isinstance(info.script, ScriptFacts):
            return "the script could not be inspected"
        if reason := why_job_may_still_work(runtime, info.script, backend, False):
            return reason
    return ""


def _with_mesh_result(
    probe: CheckResult, mesh: "MeshResult | None", uncertain: "Sequence[MeshFault]", others: Sequence[Finding]
) -> CheckResult:
    """Adds the earlier findings to the probe's result, which decides what the uncertain faults mean."""
    if any(f.code in _NETWORK_SYMPTOMS and f.severity == "error" for f in probe.findings):
        findings = [*(fault.finding for fault in uncertain), *others]
    elif probe.status == "pass":
        # A fault still matters only if the job may use a link that the probe did not.
        uses_nccl = mesh is not None and mesh.transport == "nccl"
        relevant = [f for f in uncertain if uses_nccl and f.finding.code != "loopback-address"]
        findings = [
            *others,
            *(downgraded(fault.finding, "the probe's collective worked") for fault in relevant),
        ]
    else:
        findings = [*others, *(downgraded(fault.finding, fault.caveat) for fault in uncertain)]
    if probe.status == "unchecked" and mesh and mesh.complete:
        probe = replace(probe, note=f"the hosts reach each other, but {probe.note}")
    return CheckResult.of(NAME, [*findings, *probe.findings], probe.note) if findings else probe


async def _probe_new_node(job: CoordinatorContext) -> CheckResult:
    """Probes a joining node as a job of its own, since the other nodes' devices are in use."""
    ((member, position),) = job.positions.items()
    nproc = member.info.nproc
    member.node = Node(member.info.host, 0, 0, nproc)
    alone = replace(
        position,
        run=replace(position.run, world_size=nproc, nnodes=1),
        node=member.node,
        first_role_rank=0,
        role_size=nproc,
        master_addr="localhost",
        shared_addr="localhost",
        host_rank=0,
        hosts=1,
    )
    with job.pool.subset([member]) as pool:
        await pool.ask_all(Assign(alone, ALL_CHECKS, provisional=True), Assigned)
        result = await _Probe(replace(job, pool=pool)).run()
    hint = f"\n\nThe ranks of {member.info.host} were probed alone, and are numbered from 0 here."
    return replace(result, findings=tuple(replace(f, message=f.message + hint) for f in result.findings))


class _Probe:
    """The coordinator's side of one probe."""

    def __init__(self, job: CoordinatorContext) -> None:
        self._job = job
        nodes = [member.node for member in job.members]
        self._world_size = sum(node.nproc for node in nodes)
        self._pending = {rank: ProbeState(rank, host=node.host) for node in nodes for rank in node.ranks}
        self._finished: list[ProbeState] = []
        self._is_accelerated = any(member.info.accelerated for member in job.members)
        self._has_error = False
        self._has_slow_backend = False

    async def run(self) -> CheckResult:
        infos = [member.info for member in self._job.members]
        if reason := why_no_probe(infos) or await self._ask_all(LoadFramework()):
            return CheckResult.unchecked(NAME, reason)
        states, waited = await self._run_collective()
        backend = next((state.backend for state in states if state.backend), "")
        fell_back = any(state.fell_back for state in states)
        scripts = (info.script for info in infos if isinstance(info.script, ScriptFacts))
        reasons = (
            why_job_may_still_work(infos[0].runtime, script, backend, fell_back, len(states) > 1)
            for script in scripts
        )
        result = check_reachability(states, waited, next(filter(None, reasons), ""))
        if result.status == "pass" and any(state.why_sockets for state in states):
            from rankrun_preflight.reachability import socket_findings

            return result.with_findings(socket_findings(states))
        return result

    async def _run_collective(self) -> tuple[list[ProbeState], float]:
        """Returns the last state of each rank, and the seconds waited."""
        await self._job.release_port()
        store = await self._job.pool.open_store(for_probe=True)
        began = time.monotonic()
        try:
            with self._job.updates(ProbeState, self._record):
                if not (reason := await self._ask_all(StartProbe(store))):
                    await self._wait()
        except ValueError as error:  # the probe's ranks must still give up their devices
            reason = f"a node sent a malformed message: {error}"
        if reason:
            await self._ask_all(EndProbe())
            return [ProbeState(0, error=reason, broken=True)], 0
        states, waited = [*self._finished, *self._pending.values()], time.monotonic() - began
        release = all(state.stage == "done" and state.backend != "gloo" for state in states)
        await self._ask_all(EndProbe(release))
        return states, waited

    async def _wait(self) -> None:
        def is_over() -> bool:
            return self._has_error or not self._pending

        pool, users_timeout = self._job.pool, self._job.plan.preflight.probe_timeout
        seconds = users_timeout or _PROBE_SECONDS + _PROBE_SECONDS_PER_RANK * self._world_size
        if not await pool.wait_until(is_over, seconds) and self._has_slow_backend and not users_timeout:
            await pool.wait_until(is_over, _SLOW_PROBE_SECONDS - _PROBE_SECONDS)
        if self._has_error:  # ranks that fail for the same reason do so at about the same time
            await pool.wait_until(lambda: not self._pending, _FURTHER_ERRORS_SECONDS)

    def _record(self, member: Member, state: ProbeState) -> None:
        # A rank may report that the store died before its agent does. The agent's report still counts.
        if state.rank not in self._pending and not state.broken:
            return
        state = self._pending[state.rank] = replace(state, host=member.node.host)
        debug(f"the probe: {state}")
        if state.error:
            self._has_error = True
        if state.backend == "nccl" or (state.backend in ("JAX", "XLA") and self._is_accelerated):
            self._has_slow_backend = True
        if state.settled:
            self._finished.append(self._pending.pop(state.rank))

    async def _ask_all(self, request: _ProbeRequest) -> str:
        """Returns why a node could not carry out the request, or "" if all did."""
        try:
            replies = await self._job.ask_all(request, Done)
        except NodeFault as fault:  # it is not raised, because a probe that has begun must still be ended
            return str(fault)
        for member, reply in replies.items():
            if reply.error and len(self._job.members) > 1:
                return f"on {name_nodes([member.node])}: {reply.error}"
            if reply.error:
                return reply.error
        return ""


def why_no_probe(infos: Collection[NodeInfo]) -> str:
    runtimes = {info.runtime for info in infos}
    if len(runtimes) > 1 or not runtimes <= RUNTIMES.keys():
        return f"the nodes use different runtimes: {', '.join(sorted(runtimes))}"
    return next((info.why_no_probe for info in infos if info.why_no_probe), "")
