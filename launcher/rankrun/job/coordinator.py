"""The one path of every job: roll call, preflight, start, watch, verdict."""

import asyncio
from dataclasses import replace

from rankrun.checks.preflight import Preflight
from rankrun.core.plan import Plan
from rankrun.core.report import Ending, JobEnded, Report, Run
from rankrun.core.status_view import StatusView
from rankrun.diagnose.root_cause import with_places
from rankrun.job.attempt import Attempt
from rankrun.job.heartbeat import give_up_on_the_silent, take_heartbeats
from rankrun.job.membership import call_roll
from rankrun.protocol.messages import Notice, OpenStore, Progress, Remark, StatusUpdate, StoreOpened, Verdict
from rankrun.protocol.pool import AgentPool
from rankrun.protocol.server import ControlServer
from rankrun.runtimes.environment import Store
from rankrun.watch.monitor import Orders
from rankrun_preflight.findings import Finding

_REMARKS_KEPT = 20


class Coordinator:
    """It runs beside one node's agent. With a single node there is no `lobby`."""

    def __init__(self, plan: Plan, pool: AgentPool, server: ControlServer | None) -> None:
        self._plan, self._pool, self._server = plan, pool, server
        self._preflight = Preflight(plan, pool, self._open_store)
        self._run: Run | None = None
        self._restarts = 0
        self._remarks: list[Finding] = []

    async def run(self) -> None:
        heartbeats = asyncio.create_task(take_heartbeats(self._pool, self._plan))
        try:
            ending = await self._conduct()
        except JobEnded as ended:
            ending = ended.ending
        finally:
            heartbeats.cancel()
            await self._close_server()
        verdict = Verdict(self._report(ending))
        self._pool.tell_all(verdict)
        for member in self._pool.waiting:
            member.link.send(Notice("the job has ended before it took this node in"))
            member.link.send(verdict)
        await self._pool.dismiss()

    async def _conduct(self) -> Ending:
        try:
            self._run = await call_roll(self._pool, self._plan.rendezvous)
        except JobEnded as ended:
            self._preflight.fail_roll_call(ended.ending)
            raise
        for warning in dict.fromkeys(each for m in self._pool.members for each in m.arrival.warnings):
            self._remark(warning)
        await self._preflight.run(self._run)
        ending = Ending("ok", 0)
        if self._plan.preflight.only:
            return ending
        max_restarts = max(member.arrival.max_restarts for member in self._pool.members)
        while True:
            store = await self._open_store(False)
            self._pool.tell_all(Progress(self._report(ending)))
            if self._restarts:
                self._pool.tell_all(Notice(f"restarting all ranks ({self._restarts} of {max_restarts})"))
            ending = await Attempt(self._pool, self._orders()).run(store, self._restarts)
            if ending.outcome != "failed" or self._restarts >= max_restarts:
                return ending
            self._remember(ending)
            self._restarts += 1
            ending = Ending("ok", 0)
            for member in self._pool.members:
                member.needed = True

    def _remember(self, ending: Ending) -> None:
        self._remarks += [
            replace(
                finding, severity="warning", message=f"attempt {self._restarts}: {finding.message}", fix=""
            )
            for finding in ending.findings
        ]

    def _orders(self) -> Orders:
        arrivals = [member.arrival for member in self._pool.members]
        flags = () if self._pool.onlookers else self._plan.flags  # a node that is left out may have others
        return Orders(
            gates={flag.name: flag.gate for flag in flags if flag.gate},
            skip={name for each in arrivals for name in each.skip},
            hang_timeout=min((each.hang_timeout for each in arrivals if each.hang_timeout), default=None),
            show=self._show,
            remark=self._remark,
            give_up_on_the_silent=lambda: give_up_on_the_silent(self._pool),
        )

    def _show(self, status_view: StatusView) -> None:
        self._pool.tell_all(
            StatusUpdate(status_view), lambda arrival: arrival.is_coordinator or arrival.wants_status_views
        )

    def _remark(self, finding: Finding) -> None:
        self._remarks.append(finding := self._placed(finding))
        self._pool.tell_all(Remark(finding))

    async def _open_store(self, for_probe: bool) -> Store:
        """An empty store each time: keys left by an earlier attempt would point at dead ranks."""
        await self._free_the_port()
        first = self._pool.members[0]
        store = (await self._pool.ask({first: OpenStore(for_probe)}, StoreOpened))[first].store
        if isinstance(store, Finding):
            raise JobEnded(Ending("failed", 1, (store,)) if self._restarts else Ending.refused([store]))
        return store

    async def _free_the_port(self) -> None:
        await self._close_server()

    async def _close_server(self) -> None:
        if self._server:
            await self._server.close()

    def _report(self, ending: Ending) -> Report:
        ending = replace(ending, findings=tuple(map(self._placed, ending.findings)))
        remarks = tuple(self._remarks[-_REMARKS_KEPT:])
        return Report(ending, self._preflight.results, self._run, self._restarts, remarks)

    def _placed(self, finding: Finding) -> Finding:
        if self._run and self._pool.members and (layout := self._pool.members[0].arrival.layout):
            return with_places(finding, replace(layout, world_size=self._run.world_size))
        return finding
