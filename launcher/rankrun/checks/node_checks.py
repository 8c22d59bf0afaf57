"""Makes all of one node's own checks side by side, each under the guard."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from rankrun.checks.local import check_locally
from rankrun.checks.node_facts import NodeFacts
from rankrun.checks.reachability.addresses import check_proxies
from rankrun.checks.scan import check_source
from rankrun.core.plan import REHEARSAL, Limits, Plan
from rankrun.runtimes.environment import NodePosition
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.guard import Guard
from rankrun_preflight.redaction import Redactor

_Results = Sequence[CheckResult]


async def check_node(
    plan: Plan,
    node_facts: NodeFacts,
    place: NodePosition,
    skip: Collection[str],
    redactor: Redactor,
    say: Callable[[str], None],
) -> tuple[CheckResult, ...]:
    async def of_the_host() -> _Results:
        return await asyncio.to_thread(check_locally, plan, node_facts, place.run.world_size, skip)

    async def proxies() -> _Results:
        return [check_proxies(plan, node_facts.setting, place)]

    async def scan() -> _Results:
        return [await check_source(plan, node_facts, place, redactor)]

    async def rehearsal(limits: Limits) -> _Results:
        from rankrun.checks.rehearsal import check_by_rehearsal

        return [await check_by_rehearsal(plan, node_facts, place, limits, say)]

    async def attempt(checks: Callable[[], Awaitable[_Results]], *names: str) -> _Results:
        if not (wanted := [name for name in names if name not in skip]):
            return []
        if node_facts.fault and checks is not proxies:  # for the probe, the arrival gives the reason
            return [CheckResult.unchecked(name, node_facts.fault) for name in wanted]
        with Guard(f"the check of {', '.join(wanted)}") as guard:
            return await checks()
        return [CheckResult.broken(name, guard) for name in wanted]

    attempts = [attempt(of_the_host, "memory", "devices", "known-issues"), attempt(proxies, "reachability")]
    if place.node.node_rank == 0:
        attempts.append(attempt(scan, "scan"))
        if limits := plan.preflight.rehearsal:
            attempts.append(attempt(partial(rehearsal, limits), REHEARSAL))
    return tuple(result for results in await asyncio.gather(*attempts) for result in results)
