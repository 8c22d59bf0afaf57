"""The coordinator's part in the trial collective, which runs through the job's own framework."""

import time
from collections.abc import Collection
from dataclasses import replace

from rankrun.job.attempt import StoreOpener
from rankrun.protocol.messages import (
    Done,
    EndProbe,
    LoadFramework,
    Message,
    NodeInfo,
    ProbeUpdate,
    Request,
    StartProbe,
)
from rankrun.protocol.pool import AgentPool, Member
from rankrun.runtimes import RUNTIMES
from rankrun.runtimes.detection import doubt
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.guard import debug
from rankrun_preflight.ranksets import name_nodes
from rankrun_preflight.reachability.probe import ProbeState, check_reachability
from rankrun_preflight.script.facts import ScriptFacts

# On first use NCCL sets up its rings and XLA compiles, which takes minutes on some clusters.
_PROBE_SECONDS, _SLOW_PROBE_SECONDS, _PROBE_SECONDS_PER_RANK = 20, 180, 0.25
_ECHO_SECONDS = 0.5


class Trial:
    def __init__(self, pool: AgentPool, open_store: StoreOpener, timeout: float | None) -> None:
        self._pool, self._open_store, self._timeout = pool, open_store, timeout

    async def run(self) -> CheckResult:
        arrivals = [member.arrival for member in self._pool.members]
        runtime = arrivals[0].runtime
        if reason := _why_no_probe(arrivals):
            return CheckResult.unchecked("reachability", reason)
        if reason := await self._ask_all(LoadFramework()):
            return CheckResult.unchecked("reachability", reason)
        states, waited = await self._probe()
        backend = next((state.backend for state in states if state.backend), "")
        scripts = [arrival.script for arrival in arrivals if isinstance(arrival.script, ScriptFacts)]
        fell_back = any(state.fell_back for state in states)
        doubts = filter(
            None, (doubt(runtime, script, backend, fell_back, len(states) > 1) for script in scripts)
        )
        return check_reachability(states, waited, next(doubts, ""))

    async def _ask_all(self, request: Request) -> str:
        """Returns why a node could not do it, if one could not."""
        for member, done in (await self._pool.ask_all(request, Done)).items():
            if done.error:
                return f"on {name_nodes([member.node])}: " * (len(self._pool.members) > 1) + done.error
        return ""

    async def _probe(self) -> tuple[list[ProbeState], float]:
        nodes = [member.node for member in self._pool.members]
        waiting = {rank: ProbeState(rank, host=node.host) for node in nodes for rank in node.ranks}
        settled: list[ProbeState] = []
        troubled = is_slow = False
        accelerated = any(member.arrival.accelerated for member in self._pool.members)

        def note(member: Member, message: Message) -> None:
            nonlocal troubled, is_slow
            # A rank may see the store die, and say so, before its launcher has named that.
            if isinstance(message, ProbeUpdate) and (message.state.rank in waiting or message.state.broken):
                state = waiting[message.state.rank] = replace(message.state, host=member.node.host)
                debug(f"the probe: {state}")
                troubled |= bool(state.error)
                is_slow |= state.backend == "nccl" or (state.backend in ("JAX", "XLA") and accelerated)
                if state.settled:
                    settled.append(waiting.pop(state.rank))

        def over() -> bool:
            return troubled or not waiting

        store = await self._open_store(True)
        self._pool.on_news = note
        began = time.monotonic()
        if reason := await self._ask_all(StartProbe(store)):
            await self._pool.ask_all(EndProbe(), Done)
            return [ProbeState(0, error=reason, broken=True)], 0
        given = self._timeout
        seconds = given or _PROBE_SECONDS + _PROBE_SECONDS_PER_RANK * sum(node.nproc for node in nodes)
        if not await self._pool.wait_until(over, seconds) and is_slow and not given:
            await self._pool.wait_until(over, _SLOW_PROBE_SECONDS - _PROBE_SECONDS)
        if troubled:  # ranks that fail for the same reason do so together
            await self._pool.wait_until(lambda: not waiting, _ECHO_SECONDS)
        states, waited = [*settled, *waiting.values()], time.monotonic() - began
        release = all(state.stage == "done" and state.backend != "gloo" for state in states)
        await self._pool.ask_all(EndProbe(release), Done)
        return states, waited


def _why_no_probe(arrivals: Collection[NodeInfo]) -> str:
    runtimes = {arrival.runtime for arrival in arrivals}
    if len(runtimes) > 1 or not runtimes <= RUNTIMES.keys():
        return f"the nodes use different runtimes: {', '.join(sorted(runtimes))}"
    return next((arrival.why_no_probe for arrival in arrivals if arrival.why_no_probe), "")
