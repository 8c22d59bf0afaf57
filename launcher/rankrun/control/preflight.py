"""The coordinator's part in the checks: gathers the facts, and has them judged."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from rankrun.control.crew import Crew, Member
from rankrun.control.messages import (
    Arrival,
    Assign,
    Assigned,
    Done,
    EndProbe,
    LoadFramework,
    Message,
    ProbeNews,
    StartProbe,
)
from rankrun.control.rollcall import places
from rankrun.control.supervision import StoreOpener
from rankrun.plan import CHECKS, Plan
from rankrun.report import NOT_REACHED, Ending, JobEnded, Run
from rankrun.runtimes import RUNTIMES
from rankrun.runtimes.detection import doubt
from rankrun_preflight.findings import CheckResult, Finding, Status
from rankrun_preflight.hosts import Node, finding_on, name_nodes
from rankrun_preflight.reachability.probe import ProbeState, check_reachability
from rankrun_preflight.symmetry.compare import HostFacts, check_symmetry
from rankrun_preflight.symmetry.grouping import disagreement, group_nodes
from rankrun_preflight.symmetry.script import ScriptFacts

# On first use NCCL sets up its rings and XLA compiles, which takes minutes on some clusters.
_PROBE_SECONDS, _SLOW_PROBE_SECONDS, _PROBE_SECONDS_PER_RANK = 20, 180, 0.25
_ECHO_SECONDS = 0.5
_WORST_FIRST: tuple[Status, ...] = ("fail", "warn", "unchecked", "pass")


class Preflight:
    """`results` is whole at every moment, so that a job that ends early still has a true report."""

    def __init__(self, plan: Plan, crew: Crew, open_store: StoreOpener) -> None:
        self._plan, self._crew, self._open_store = plan, crew, open_store
        self._skip: Collection[str] = plan.preflight.skip
        self._strict = False
        self._results: dict[str, CheckResult] = {}

    @property
    def results(self) -> tuple[CheckResult, ...]:
        return whole(self._results, self._skip)

    def fail_roll_call(self, ending: Ending) -> None:
        self._results.update(roll_call_results(ending))

    async def run(self, run: Run) -> None:
        """Raises `JobEnded` at the first check that refuses the job, the quick ones first."""
        members = self._crew.members
        self._skip = {name for member in members for name in member.arrival.skip}
        self._strict = any(member.arrival.strict for member in members)
        requests = {
            member: Assign(place, tuple(self._skip)) for member, place in places(members, run).items()
        }
        by_check: dict[str, dict[Node, CheckResult]] = {}
        for member, reply in (await self._crew.ask(requests, Assigned)).items():
            for local in reply.results:
                by_check.setdefault(local.name, {})[member.node] = local
        self._judge("symmetry", self._symmetry)
        for name, results in by_check.items():
            self._judge(name, partial(_merge, results))
        self._refuse_if_failed()
        if "reachability" not in self._skip:
            result = await self._reachability(run)
            self._judge("reachability", lambda: result)
            self._refuse_if_failed()

    def _judge(self, name: str, check: Callable[[], CheckResult]) -> None:
        if name in self._skip:
            return
        result = CheckResult.attempt(name, check)
        if silenced := sorted({finding.code for finding in result.findings if finding.code in self._skip}):
            rest = [finding for finding in result.findings if finding.code not in silenced]
            note = f"without {', '.join(silenced)}"
            result = CheckResult.of(name, rest, note) if rest else CheckResult(name, "skipped", (), note)
        self._results[name] = result.strict() if self._strict else result

    def _refuse_if_failed(self) -> None:
        if any(result.status == "fail" for result in self._results.values()):
            raise JobEnded(Ending.refused())

    def _symmetry(self) -> CheckResult:
        arrivals = {member.node: member.arrival for member in self._crew.members}
        hosts = [HostFacts(node, a.role, a.target, a.arguments, a.script) for node, a in arrivals.items()]
        runtimes = [RUNTIMES[a.runtime] for a in arrivals.values() if a.runtime in RUNTIMES]
        result = check_symmetry(hosts, sorted({name for runtime in runtimes for name in runtime.packages}))
        seeds = {node: a.hash_seed for node, a in arrivals.items() if a.hash_seed}
        fix = "set one value on every node, or none; sets of strings iterate in an order that depends on it."
        if differing := disagreement(seeds, "PYTHONHASHSEED", "hash-seed-differs", "warning", fix):
            status = "warn" if result.status == "pass" else result.status
            return replace(result, status=status, findings=(*result.findings, *differing))
        return result

    async def _reachability(self, run: Run) -> CheckResult:
        arrivals = [member.arrival for member in self._crew.members]
        runtime = arrivals[0].runtime
        if reason := _why_no_probe(arrivals):
            return CheckResult.unchecked("reachability", reason)
        for member, done in (await self._crew.ask_all(LoadFramework(), Done)).items():
            if done.error:
                where = f"on {name_nodes([member.node])}: " if len(arrivals) > 1 else ""
                return CheckResult.unchecked("reachability", where + done.error)
        states, waited = await self._probe(run)
        backend = next((state.backend for state in states if state.backend), "")
        scripts = [arrival.script for arrival in arrivals if isinstance(arrival.script, ScriptFacts)]
        fell_back = any(state.fell_back for state in states)
        doubts = filter(None, (doubt(runtime, script, backend, fell_back) for script in scripts))
        return check_reachability(states, waited, next(doubts, ""))

    async def _probe(self, run: Run) -> tuple[list[ProbeState], float]:
        nodes = [member.node for member in self._crew.members]
        waiting = {rank: ProbeState(rank, host=node.host) for node in nodes for rank in node.ranks}
        settled: list[ProbeState] = []
        troubled = is_slow = False
        accelerated = any(member.arrival.accelerated for member in self._crew.members)

        def note(member: Member, message: Message) -> None:
            nonlocal troubled, is_slow
            if isinstance(message, ProbeNews) and message.state.rank in waiting:
                state = waiting[message.state.rank] = replace(message.state, host=member.node.host)
                troubled |= bool(state.error)
                is_slow |= state.backend == "nccl" or (state.backend in ("JAX", "XLA") and accelerated)
                if state.settled:
                    settled.append(waiting.pop(state.rank))

        def over() -> bool:
            return troubled or not waiting

        store = await self._open_store(True)
        self._crew.on_news = note
        began = time.monotonic()
        await self._crew.ask_all(StartProbe(store), Done)
        given = self._plan.preflight.probe_timeout
        seconds = given or _PROBE_SECONDS + _PROBE_SECONDS_PER_RANK * run.world_size
        if not await self._crew.wait_until(over, seconds) and is_slow and not given:
            await self._crew.wait_until(over, _SLOW_PROBE_SECONDS - _PROBE_SECONDS)
        if troubled:  # ranks that fail for the same reason do so together
            await self._crew.wait_until(lambda: not waiting, _ECHO_SECONDS)
        states, waited = [*settled, *waiting.values()], time.monotonic() - began
        await self._crew.ask_all(EndProbe(), Done)
        return states, waited


def whole(results: Mapping[str, CheckResult], skip: Collection[str]) -> tuple[CheckResult, ...]:
    """A result for every check, so that none that was not made can be taken for passed."""
    rest = {
        name: CheckResult(name, "skipped") if name in skip else CheckResult.unchecked(name, NOT_REACHED)
        for name in CHECKS
    }
    return tuple({**rest, **results}.values())


def roll_call_results(ending: Ending) -> dict[str, CheckResult]:
    """For a job that ended before it had formed."""
    if ending.outcome == "interrupted":
        return {}
    name = "reachability" if ending.findings[0].code == "port-in-use" else "symmetry"
    return {name: CheckResult(name, "fail")}


def _why_no_probe(arrivals: Collection[Arrival]) -> str:
    runtimes = {arrival.runtime for arrival in arrivals}
    if len(runtimes) > 1 or not runtimes <= RUNTIMES.keys():
        return f"the nodes use different runtimes: {', '.join(sorted(runtimes))}"
    return next((arrival.why_no_probe for arrival in arrivals if arrival.why_no_probe), "")


def _merge(results: Mapping[Node, CheckResult]) -> CheckResult:
    """One result from each node's own, with equal findings said once."""
    worst = min(results.values(), key=lambda result: _WORST_FIRST.index(result.status))
    findings: list[Finding] = []
    for of_group, nodes in group_nodes(
        {n: r.findings for n, r in results.items() if r.status == worst.status}
    )[:2]:
        where = f"on {name_nodes(nodes)}: " if len(nodes) < len(results) else ""
        findings += [
            finding_on(nodes, f.code, f.severity, where + f.message, f.fix, f.locations) for f in of_group
        ]
    return replace(worst, findings=tuple(findings))
