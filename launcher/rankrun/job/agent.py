"""One node's agent: does what the coordinator asks, and tells it what happens here."""

import asyncio
import contextlib
import re
import signal
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from rankrun.checks.node_checks import check_node
from rankrun.checks.node_facts import Survey, reread
from rankrun.checks.probe_manager import Workbench
from rankrun.checks.reachability.mesh_agent import Outpost
from rankrun.checks.symmetry.description import Describer
from rankrun.core.plan import Plan
from rankrun.core.rank_state import RankState
from rankrun.core.report import Ending, Report
from rankrun.job.heartbeat import Pulse
from rankrun.protocol import messages as m
from rankrun.protocol.connection import Link, LinkError
from rankrun.protocol.mesh_messages import CloseMesh, Dial, MeshOpened, OpenMesh
from rankrun.protocol.pool import HOST_LOST_FIX
from rankrun.protocol.symmetry_messages import ComparisonRequest
from rankrun.protocol.watch_messages import Poll
from rankrun.ranks.forkserver import Template
from rankrun.ranks.local_ranks import Ranks, Surroundings
from rankrun.ranks.output.log_files import LogFolder
from rankrun.ranks.output.reporter import Narrator
from rankrun.runs.recorder import Recorder
from rankrun.runtimes.environment import Place, stale_in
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
        self, plan: Plan, narrator: Narrator, recorder: Recorder, redactor: Redactor, report: Report
    ) -> None:
        self.report = report
        self.interruption: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._plan, self._narrator, self._redactor = plan, narrator, redactor
        self._recorder = recorder
        self._link: Link | None = None
        self._place: Place | None = None
        self._logs: LogFolder | None = None
        self._ranks: Ranks | None = None
        self._outpost = Outpost()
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

    async def serve(self, link: Link, survey: Survey, workbench: Workbench) -> None:
        """Returns with `report` final, and the ranks possibly still running."""
        self._link = link
        workbench.on_probe = lambda state: link.send(m.ProbeNews(state))
        workbench.on_store_death = lambda death: link.send(m.Remark(store_died(death, survey.arrival.host)))
        requests: asyncio.Queue[m.Request] = asyncio.Queue()
        pulse = Pulse(link, self._plan, lambda: self._ranks.states if self._ranks else ())
        beating = asyncio.create_task(pulse.keep(self._narrator.say))
        if survey.arrival.is_coordinator:
            beating.cancel()
        listening = asyncio.create_task(self._listen(link, requests, pulse))
        working = asyncio.create_task(self._work(link, requests, survey, workbench))
        link.send(survey.arrival)
        if survey.arrival.is_coordinator:
            self._recorder.open(lambda: link.send(m.SceneWanted()))
        try:
            await self.until_interrupted(listening, working)
            if working.done():
                working.result()
            working.cancel()
            await asyncio.wait([listening], timeout=_INTERRUPT_PATIENCE)
            if not (listening.done() and listening.result()):
                self._end_alone(survey.arrival.host)
        finally:
            for task in (listening, working, beating):
                task.cancel()
            link.close()
            self._outpost.close()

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

    async def _listen(self, link: Link, requests: asyncio.Queue[m.Request], pulse: Pulse) -> bool:
        """Returns whether a verdict came."""
        faults: set[str] = set()
        try:
            while True:
                message = await link.receive()
                if isinstance(message, m.Request):
                    requests.put_nowait(message)
                    continue
                with Guard(f"the handling of a {type(message).__name__} message") as guard:
                    self._hear(message, link, pulse)
                if guard.fault and guard.note not in faults:  # a poll comes every second
                    faults.add(guard.note)
                    self._narrator.say(guard.note)
                if isinstance(message, m.Verdict):
                    return True
        except LinkError as error:
            finding = await self._explain_loss(link, error)
            self.report = replace(self.report, ending=Ending.host_lost(finding))
            return False

    def _hear(self, news: m.Message, link: Link, pulse: Pulse) -> None:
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
                self._narrator.progress(report)
            case m.Ping():
                pulse.answer()
            case m.Notice(text):
                self._narrator.say(text)
            case m.Remark(finding):
                if finding.code == "store-died":
                    self._store_death = finding
                self._narrator.remark(finding)
            case m.Staged(scene):
                self._recorder.show(scene)
            case Poll() as poll if self._ranks:
                self._ranks.lookout.take(poll, link)

    async def _explain_loss(self, link: Link, error: LinkError) -> Finding:
        if self._place and link.silent and await self._outpost.is_cut_off():
            here = [self._place.node]
            message = f"{name_nodes(here)} is cut off: neither the coordinator nor any other host answers"
            return finding_on(here, "host-lost", "error", message, HOST_LOST_FIX)
        message = f"lost the coordinator at {self._plan.rendezvous.endpoint}: {error}"
        host = self._place.coordinator_host if self._place else self._plan.rendezvous.host
        return Finding("host-lost", "error", message, HOST_LOST_FIX, hosts=(host,))

    async def _work(
        self, link: Link, requests: asyncio.Queue[m.Request], survey: Survey, workbench: Workbench
    ) -> None:
        while True:
            request = await requests.get()
            debug(f"the coordinator asks for {type(request).__name__}")
            if isinstance(request, _OF_THE_LAUNCH):
                link.send(await self._carry_out(request, link, survey, workbench))
                continue
            with Guard(f"the request {type(request).__name__}") as guard:
                link.send(await self._carry_out(request, link, survey, workbench))
            if guard.fault:
                link.send(m.Done(guard.note))

    async def _carry_out(
        self, request: m.Request, link: Link, survey: Survey, workbench: Workbench
    ) -> m.Reply:
        match request:
            case m.Assign(place, skip, provisional):
                self._place = place
                workbench.template.start(place.run.hash_seed)
                if not provisional:
                    debug(f"this is {place.node} in {place.run}")
                    with Guard("the note on stale variables"):
                        self._narrator.assigned(place, stale_in(self._plan, survey.setting, place))
                results = await check_node(
                    self._plan, survey, place, skip, self._redactor, self._narrator.say
                )
                return m.Assigned(results)
            case m.Reread():
                with Guard("the second reading of the script") as guard:
                    return m.ScriptRead(await reread(self._plan, survey, self._redactor))
                return m.ScriptRead(guard.note)
            case OpenMesh():
                station = await self._outpost.open(request, survey.setting, link.own_address)
                return MeshOpened(station)
            case Dial():
                return await self._outpost.dial(request)
            case CloseMesh():
                self._outpost.close()
            case _ if isinstance(request, ComparisonRequest) and self._place:
                return await self._describer.answer(request, survey, self._place.node.node_rank)
            case m.LoadFramework():
                return m.Done(await workbench.load())
            case m.OpenStore(for_probe):
                return m.StoreOpened(await workbench.open_store(for_probe))
            case m.StartProbe(store) if self._place:
                workbench.start_probe(self._place, store, self._outpost.cures)
            case m.EndProbe(release) if self._place:
                await workbench.end_probe(self._place.node.node_rank == 0, release)
            case m.StartRanks() if self._place and not self._plan.preflight.only:
                if self._place.node.node_rank != 0:
                    await workbench.close()
                await workbench.template.ready()
                self._start_ranks(request, survey, self._place, link, workbench.template)
            case m.Inquire() if self._ranks:
                await self._ranks.inquire()
            case m.StopRanks(stuck) if self._ranks:
                self._ranks.give_up_on(stuck)
                self._ranks.stop(signal.SIGTERM)
                await self._ranks.gone()
                await self.await_output(self._ranks.output.drained())
            case m.StandDown():
                await self._stand_down(workbench)
                return m.StoodDown()
        return m.Done()

    async def _stand_down(self, workbench: Workbench) -> None:
        self._outpost.close()
        if self._ranks:
            self._ranks.stop(signal.SIGTERM)
            await self._ranks.gone()
            await self.await_output(self._ranks.output.drained())
        await workbench.reset()

    def _start_ranks(
        self, request: m.StartRanks, survey: Survey, place: Place, link: Link, template: Template
    ) -> None:
        if self.interruption.done():
            return
        plan, consoles = self._plan, self._narrator.consoles
        self._logs = self._logs or LogFolder(plan.output, plan.rendezvous.id, consoles.say)
        around = Surroundings(
            plan,
            replace(survey.setting, cures=self._outpost.cures),
            place,
            consoles,
            self._logs,
            self._redactor,
            lambda state: _tell_of_rank(link, state),
        )
        try:
            self._ranks = Ranks(around, request.store, request.attempt, template)
            if fault := template.take_fault():
                self._narrator.say(f"the ranks start cold, since {fault}")
            template.retire_unless_restarts()
        except OSError as error:  # out of processes or descriptors
            for rank in place.node.ranks:
                around.tell(RankState(rank, place.node.host, returncode=126, start_error=str(error)))


def _tell_of_rank(link: Link, state: RankState) -> None:
    debug(f"rank {state.rank} is process {state.pid}, with exit status {state.returncode}")
    link.send(m.RankNews(state))
