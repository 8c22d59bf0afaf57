"""One node's agent: does what the coordinator asks, and tells it what happens here."""

import asyncio
import contextlib
import re
import signal
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from rankrun.checks.node_checks import check_node
from rankrun.checks.node_facts import NodeFacts, reread
from rankrun.checks.probe_manager import ProbeManager
from rankrun.checks.reachability.mesh_agent import MeshAgent
from rankrun.checks.symmetry.description import Describer
from rankrun.core.plan import Plan
from rankrun.core.rank_state import RankState
from rankrun.core.report import Ending, Report
from rankrun.job.heartbeat import Heartbeat
from rankrun.protocol import messages as m
from rankrun.protocol.connection import Connection, ControlConnectionError
from rankrun.protocol.mesh_messages import CloseMesh, Dial, MeshOpened, OpenMesh
from rankrun.protocol.pool import HOST_LOST_FIX
from rankrun.protocol.symmetry_messages import ComparisonRequest
from rankrun.protocol.watch_messages import Poll
from rankrun.ranks.forkserver import Forkserver
from rankrun.ranks.local_ranks import Ranks, Surroundings
from rankrun.ranks.output.log_files import LogFolder
from rankrun.ranks.output.reporter import Reporter
from rankrun.runs.recorder import RunRecorder
from rankrun.runtimes.environment import NodePosition, stale_in
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard, debug
from rankrun_preflight.ranksets import finding_on, name_nodes
from rankrun_preflight.redaction import Redactor

# What is said when the store's process dies under the ranks, whose own errors would blame the network.

# What a rank's error or stack shows when it has lost the store, or waits for it.
_OF_THE_STORE = re.compile(
    r"Dist(Network|Store)Error|TCPStore|Broken pipe|Connection reset by peer|Failed to (recv|send)"
    r"|init_process_group|new_group|rendezvous"
)
_SYMPTOMS = ("peer-lost", "world-unfilled")


def store_died(death: str, host: str) -> Finding:
    message = (
        f"the ranks have lost their store on {host}: {death}\n"
        "They need it to make a process group. It was rankrun's own process; the network is not at fault."
    )
    fix = "find out what ended it, such as the kernel's OOM killer. RANKRUN_DEBUG=1 shows its output."
    return Finding("store-died", "warning", message, fix, hosts=(host,))


def with_store_death(report: Report, death: Finding) -> Report:
    """The death is the cause if the job failed for want of the store. The exit code stays as it is."""
    if report.ending.outcome in ("failed", "diverged"):
        first, *rest = report.ending.findings
        if first.code in _SYMPTOMS or _OF_THE_STORE.search(first.message):
            findings = (replace(death, severity="error"), replace(first, severity="warning", fix=""), *rest)
            return replace(report, ending=replace(report.ending, findings=findings))
    return replace(report, remarks=(*report.remarks, death))


# After a signal, how long to wait for a verdict, and for a reader that has stopped reading.
_INTERRUPT_PATIENCE = 2.0
_STALLED_OUTPUT_PATIENCE = 3.0
# No job can do without these. Any other request may break, and is then answered with its fault.
_OF_THE_LAUNCH = (m.Assign, m.OpenStore, m.StartRanks, m.StopRanks, m.StandDown)


class Agent:
    def __init__(
        self, plan: Plan, reporter: Reporter, recorder: RunRecorder, redactor: Redactor, report: Report
    ) -> None:
        self.report = report
        self.interruption: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._plan, self._reporter, self._redactor = plan, reporter, redactor
        self._recorder = recorder
        self._link: Connection | None = None
        self._place: NodePosition | None = None
        self._logs: LogFolder | None = None
        self._ranks: Ranks | None = None
        self._mesh_agent = MeshAgent()
        self._describer = Describer(plan, redactor)
        self._store_death: Finding | None = None
        self._earlier_store_deaths: tuple[Finding, ...] = ()

    def interrupt(self, signum: int) -> None:
        if not self.interruption.done():
            self.interruption.set_result(signum)
            if self._link:
                self._link.send(m.Interrupt(signum))
            if self._ranks:
                self._ranks.stop(signum)
        elif signum == signal.SIGINT and self._ranks:  # a scheduler may repeat SIGTERM; a person repeats this
            self._ranks.kill()

    def forward(self, signum: int) -> None:
        if self._ranks:
            self._ranks.forward(signum)

    def window_changed(self) -> None:
        if self._ranks:
            self._ranks.output.copy_window_size()

    async def until_interrupted(self, *tasks: asyncio.Future[Any]) -> None:
        """Waits for the first of the tasks to end, or for a signal that ends the job."""
        await asyncio.wait([*tasks, self.interruption], return_when=asyncio.FIRST_COMPLETED)

    async def serve(self, link: Connection, node_facts: NodeFacts, probe_manager: ProbeManager) -> None:
        """Returns with `report` final, and the ranks possibly still running."""
        self._link = link
        probe_manager.on_probe = lambda state: link.send(m.ProbeUpdate(state))
        probe_manager.on_store_death = lambda death: link.send(
            m.Remark(store_died(death, node_facts.arrival.host))
        )
        requests: asyncio.Queue[m.Request] = asyncio.Queue()
        heartbeat = Heartbeat(link, self._plan, lambda: self._ranks.states if self._ranks else ())
        beating = asyncio.create_task(heartbeat.keep(self._reporter.say))
        if node_facts.arrival.is_coordinator:
            beating.cancel()
        listening = asyncio.create_task(self._listen(link, requests, heartbeat))
        working = asyncio.create_task(self._work(link, requests, node_facts, probe_manager))
        link.send(node_facts.arrival)
        if node_facts.arrival.is_coordinator:
            self._recorder.open(lambda: link.send(m.RequestStatus()))
        try:
            await self.until_interrupted(listening, working)
            if working.done():
                working.result()
            working.cancel()
            await asyncio.wait([listening], timeout=_INTERRUPT_PATIENCE)
            if not (listening.done() and listening.result()):
                self._end_alone(node_facts.arrival.host)
        finally:
            for task in (listening, working, beating):
                task.cancel()
            link.close()
            self._mesh_agent.close()

    async def close(self) -> None:
        """Ends whatever still runs, and delivers the last of its output."""
        ending = self.report.ending
        if self._ranks:
            if ending.outcome != "ok":
                self._ranks.stop(
                    ending.exit_code - 128 if ending.outcome == "interrupted" else signal.SIGTERM
                )
            await self._ranks.gone()
            await self.await_output(self._ranks.output.drained())
            if ending.outcome not in ("failed", "diverged"):  # else the verdict shows them
                self._ranks.release_tracebacks(with_echoes=ending.outcome != "host-lost")
                await self.await_output(self._ranks.output.drained())
        if self._logs:
            self._logs.close()

    async def await_output(self, delivery: Coroutine[None, None, None]) -> None:
        """A slow reader is waited for without limit, unless we have been told to stop."""
        draining = asyncio.create_task(delivery)
        await self.until_interrupted(draining)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(draining, _STALLED_OUTPUT_PATIENCE)

    def _end_alone(self, host: str) -> None:
        if self.interruption.done():
            self.report = replace(self.report, ending=Ending.interrupted(self.interruption.result(), host))

    async def _listen(
        self, link: Connection, requests: asyncio.Queue[m.Request], heartbeat: Heartbeat
    ) -> bool:
        """Returns whether a verdict came."""
        faults: set[str] = set()
        try:
            while True:
                message = await link.receive()
                if isinstance(message, m.Request):
                    requests.put_nowait(message)
                    continue
                with Guard(f"the handling of a {type(message).__name__} message") as guard:
                    self._hear(message, link, heartbeat)
                if guard.fault and guard.note not in faults:  # a poll comes every second
                    faults.add(guard.note)
                    self._reporter.say(guard.note)
                if isinstance(message, m.Verdict):
                    return True
        except ControlConnectionError as error:
            finding = await self._explain_loss(link, error)
            self.report = replace(self.report, ending=Ending.host_lost(finding))
            return False

    def _hear(self, news: m.Message, link: Connection, heartbeat: Heartbeat) -> None:
        match news:
            case m.Verdict(report):
                remarks = (*self._earlier_store_deaths, *report.remarks)
                self.report = replace(report, checks=report.checks or self.report.checks, remarks=remarks)
                if self._store_death:
                    self.report = with_store_death(self.report, self._store_death)
            case m.Progress(report):
                self.report = report
                if self._store_death:  # the next attempt has a new store
                    self._earlier_store_deaths, self._store_death = (self._store_death,), None
                self._recorder.begin(report)
                self._reporter.progress(report)
            case m.Ping():
                heartbeat.answer()
            case m.Notice(text):
                self._reporter.say(text)
            case m.Remark(finding):
                if finding.code == "store-died":
                    self._store_death = finding
                self._reporter.remark(finding)
            case m.StatusUpdate(status_view):
                self._recorder.show(status_view)
            case Poll() as poll if self._ranks:
                self._ranks.collector.take(poll, link)

    async def _explain_loss(self, link: Connection, error: ControlConnectionError) -> Finding:
        if self._place and link.silent and await self._mesh_agent.is_cut_off():
            here = [self._place.node]
            message = f"{name_nodes(here)} is cut off: neither the coordinator nor any other host answers"
            return finding_on(here, "host-lost", "error", message, HOST_LOST_FIX)
        message = f"lost the coordinator at {self._plan.rendezvous.endpoint}: {error}"
        host = self._place.coordinator_host if self._place else self._plan.rendezvous.host
        return Finding("host-lost", "error", message, HOST_LOST_FIX, hosts=(host,))

    async def _work(
        self,
        link: Connection,
        requests: asyncio.Queue[m.Request],
        node_facts: NodeFacts,
        probe_manager: ProbeManager,
    ) -> None:
        while True:
            request = await requests.get()
            debug(f"the coordinator asks for {type(request).__name__}")
            if isinstance(request, _OF_THE_LAUNCH):
                link.send(await self._carry_out(request, link, node_facts, probe_manager))
                continue
            with Guard(f"the request {type(request).__name__}") as guard:
                link.send(await self._carry_out(request, link, node_facts, probe_manager))
            if guard.fault:
                link.send(m.Done(guard.note))

    async def _carry_out(
        self, request: m.Request, link: Connection, node_facts: NodeFacts, probe_manager: ProbeManager
    ) -> m.Reply:
        match request:
            case m.Assign(place, skip, provisional):
                self._place = place
                probe_manager.forkserver.start(place.run.hash_seed)
                if not provisional:
                    debug(f"this is {place.node} in {place.run}")
                    with Guard("the note on stale variables"):
                        self._reporter.assigned(place, stale_in(self._plan, node_facts.setting, place))
                results = await check_node(
                    self._plan, node_facts, place, skip, self._redactor, self._reporter.say
                )
                return m.Assigned(results)
            case m.Reread():
                with Guard("the second reading of the script") as guard:
                    return m.ScriptRead(await reread(self._plan, node_facts, self._redactor))
                return m.ScriptRead(guard.note)
            case OpenMesh():
                station = await self._mesh_agent.open(request, node_facts.setting, link.own_address)
                return MeshOpened(station)
            case Dial():
                return await self._mesh_agent.dial(request)
            case CloseMesh():
                self._mesh_agent.close()
            case _ if isinstance(request, ComparisonRequest) and self._place:
                return await self._describer.answer(request, node_facts, self._place.node.node_rank)
            case m.LoadFramework():
                return m.Done(await probe_manager.load())
            case m.OpenStore(for_probe):
                return m.StoreOpened(await probe_manager.open_store(for_probe))
            case m.StartProbe(store) if self._place:
                probe_manager.start_probe(self._place, store, self._mesh_agent.cures)
            case m.EndProbe(release) if self._place:
                await probe_manager.end_probe(self._place.node.node_rank == 0, release)
            case m.StartRanks() if self._place and not self._plan.preflight.only:
                if self._place.node.node_rank != 0:
                    await probe_manager.close()
                await probe_manager.forkserver.ready()
                self._start_ranks(request, node_facts, self._place, link, probe_manager.forkserver)
            case m.RequestRankStates() if self._ranks:
                await self._ranks.inquire()
            case m.StopRanks(stuck) if self._ranks:
                self._ranks.give_up_on(stuck)
                self._ranks.stop(signal.SIGTERM)
                await self._ranks.gone()
                await self.await_output(self._ranks.output.drained())
            case m.StandDown():
                await self._stand_down(probe_manager)
                return m.StoodDown()
        return m.Done()

    async def _stand_down(self, probe_manager: ProbeManager) -> None:
        self._mesh_agent.close()
        if self._ranks:
            self._ranks.stop(signal.SIGTERM)
            await self._ranks.gone()
            await self.await_output(self._ranks.output.drained())
        await probe_manager.reset()

    def _start_ranks(
        self,
        request: m.StartRanks,
        node_facts: NodeFacts,
        place: NodePosition,
        link: Connection,
        forkserver: Forkserver,
    ) -> None:
        if self.interruption.done():
            return
        plan, consoles = self._plan, self._reporter.consoles
        self._logs = self._logs or LogFolder(plan.output, plan.rendezvous.id, consoles.say)
        around = Surroundings(
            plan,
            replace(node_facts.setting, cures=self._mesh_agent.cures),
            place,
            consoles,
            self._logs,
            self._redactor,
            lambda state: _tell_of_rank(link, state),
        )
        try:
            self._ranks = Ranks(around, request.store, request.attempt, forkserver)
            if fault := forkserver.take_fault():
                self._reporter.say(f"the ranks start cold, since {fault}")
            forkserver.retire_unless_restarts()
        except OSError as error:  # out of processes or descriptors
            for rank in place.node.ranks:
                around.tell(RankState(rank, place.node.host, returncode=126, start_error=str(error)))


def _tell_of_rank(link: Connection, state: RankState) -> None:
    debug(f"rank {state.rank} is process {state.pid}, with exit status {state.returncode}")
    link.send(m.RankUpdate(state))
