"""The coordinator's part in the checks: gathers the facts, and has them judged."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from rankrun.checks.reachability.check import check_reachability
from rankrun.checks.reachability.probe import Trial
from rankrun.checks.symmetry.check import compare_hosts
from rankrun.core.plan import CHECKS, OF_THE_SCRIPT, Plan
from rankrun.core.report import NOT_REACHED, Ending, JobEnded, Run
from rankrun.job.attempt import StoreOpener
from rankrun.job.membership import places
from rankrun.protocol.messages import Assign, Assigned
from rankrun.protocol.pool import AgentPool
from rankrun_preflight.findings import CheckResult, Finding, Status
from rankrun_preflight.guard import debug
from rankrun_preflight.ranksets import Node, finding_on, host_names, name_nodes
from rankrun_preflight.symmetry.grouping import group_nodes

_WORST_FIRST: tuple[Status, ...] = ("fail", "warn", "unchecked", "pass")


class Preflight:
    """`results` is whole at every moment, so that a job that ends early still has a true report."""

    def __init__(self, plan: Plan, pool: AgentPool, open_store: StoreOpener) -> None:
        self._plan, self._pool, self._open_store = plan, pool, open_store
        self._skip: Collection[str] = plan.preflight.skip
        self._strict = False
        self._results: dict[str, CheckResult] = {}

    @property
    def results(self) -> tuple[CheckResult, ...]:
        return whole(self._results, self._skip)

    def fail_roll_call(self, ending: Ending) -> None:
        self._results.update(roll_call_results(ending))

    async def run(self, run: Run, spared: Collection[str] = ()) -> None:
        """Raises `JobEnded` at the first check that refuses the job, the quick ones first."""
        members = self._pool.members
        self._skip = {name for member in members for name in member.arrival.skip}.union(spared)
        self._strict = any(member.arrival.strict for member in members)
        requests = {
            member: Assign(place, tuple(self._skip)) for member, place in places(members, run).items()
        }
        by_check: dict[str, dict[Node, CheckResult]] = {}
        nodes_on = Counter(member.node.host for member in members)
        for member, reply in (await self._pool.ask(requests, Assigned)).items():
            for local in reply.results:
                is_alone = nodes_on[member.node.host] == 1
                by_check.setdefault(local.name, {})[member.node] = local if is_alone else _shared(local)
        if "symmetry" not in self._skip:
            symmetry = await compare_hosts(self._pool)
            self._judge("symmetry", lambda: symmetry)
        # The check is not made until the hosts have been tried together.
        own = by_check.pop("reachability", None)
        known = CheckResult.attempt("reachability", partial(_merge, own)) if own else None
        for name, results in by_check.items():
            self._judge(name, partial(self._for_the_job if name in OF_THE_SCRIPT else _merge, results))
        self._refuse_if_failed()
        if "reachability" not in self._skip:
            trial = Trial(self._pool, self._open_store, self._plan.preflight.probe_timeout)
            result = await check_reachability(self._pool, trial.run, self._skip, known)
            self._judge("reachability", lambda: result)
            self._refuse_if_failed()

    def _for_the_job(self, results: Mapping[Node, CheckResult]) -> CheckResult:
        def with_hosts(finding: Finding) -> Finding:
            nodes, ranks = (member.node for member in self._pool.members), set(finding.ranks)
            return replace(finding, hosts=host_names(n.host for n in nodes if not ranks.isdisjoint(n.ranks)))

        (result,) = results.values()
        return replace(result, findings=tuple(map(with_hosts, result.findings)))

    def _judge(self, name: str, check: Callable[[], CheckResult]) -> None:
        if name not in self._skip:
            result = CheckResult.attempt(name, lambda: as_asked(check(), self._skip, self._strict))
            debug(" ".join([f"{name}: {result.status}", result.note, *(f.code for f in result.findings)]))
            self._results[name] = result

    def _refuse_if_failed(self) -> None:
        if any(result.status == "fail" for result in self._results.values()):
            raise JobEnded(Ending.refused())


def as_asked(result: CheckResult, skip: Collection[str], strict: bool) -> CheckResult:
    """Without the findings that `--skip` silences, and with `--strict` applied to the rest."""
    if silenced := sorted({finding.code for finding in result.findings if finding.code in skip}):
        rest = [finding for finding in result.findings if finding.code not in silenced]
        name, note = result.name, f"without {', '.join(silenced)}"
        if result.status == "unchecked":  # its reason still holds
            result = replace(result, findings=tuple(rest))
        else:
            result = CheckResult.of(name, rest, note) if rest else CheckResult(name, "skipped", (), note)
    return result.strict() if strict else result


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
    name = "reachability" if ending.findings[0].code in ("port-in-use", "host-unreachable") else "symmetry"
    return {name: CheckResult(name, "fail")}


def _shared(result: CheckResult) -> CheckResult:
    """For a node that shares its host: the devices that it leaves idle may be another node's."""
    rest = [finding for finding in result.findings if finding.code != "devices-idle"]
    return CheckResult.of(result.name, rest, result.note) if result.status == "warn" else result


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
