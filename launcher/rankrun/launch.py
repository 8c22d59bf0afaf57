"""Carries out a plan in this process, from the first signal handler to the last line of output."""

import asyncio
import os
import signal
import socket
import sys
import time
from dataclasses import replace

from rankrun import __version__
from rankrun.checks.local import describe_job
from rankrun.checks.node_facts import NodeFacts, node_facts
from rankrun.checks.preflight import roll_call_results, whole
from rankrun.checks.probe_manager import ProbeManager
from rankrun.core.plan import Plan
from rankrun.core.report import Ending, JobEnded, Report
from rankrun.job import rendezvous
from rankrun.job.agent import Agent
from rankrun.ranks import signals
from rankrun.ranks.forkserver import Forkserver
from rankrun.ranks.output.console import Consoles
from rankrun.ranks.output.reporter import Reporter
from rankrun.runs import last_good
from rankrun.runs.recorder import RunRecorder
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import debug, sparing_the_job, use_redactor
from rankrun_preflight.hardware.limits import raise_soft_limits
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.script.facts import ScriptFacts


def launch(
    plan: Plan, recorder: RunRecorder, reporter: Reporter | None = None, forkserver: Forkserver | None = None
) -> Report:
    reporter = reporter or Reporter(Consoles(), plan.report_mode, plan.preflight.only, plan.flags)
    return asyncio.run(_Launcher(plan, reporter, recorder, forkserver or Forkserver(plan)).run())


class _Launcher:
    def __init__(self, plan: Plan, reporter: Reporter, recorder: RunRecorder, forkserver: Forkserver) -> None:
        self._plan, self._reporter, self._recorder = plan, reporter, recorder
        flags = {flag.name: str(flag.value) for flag in plan.flags}
        secrets = {**plan.environment, **flags, "RANKRUN_TOKEN": plan.token or ""}
        self._redactor = Redactor({})
        with sparing_the_job("the search for secrets", reporter.say):
            self._redactor = Redactor(secrets, plan.command.arguments)
            use_redactor(self._redactor)
        self._forkserver = forkserver
        self._probe_manager: ProbeManager | None = None
        self._problem: Finding | None = None

    async def run(self) -> Report:
        plan = self._plan
        unborn = Report(Ending.refused(), whole({}, plan.preflight.skip))
        agent = Agent(plan, self._reporter, self._recorder, self._redactor, unborn)
        debug(f"rankrun {__version__} on {sys.executable} starts {plan.nproc} ranks here")
        debug(f"the command is {plan.command.python} {plan.command.target} {self._redactor.arguments}")
        with sparing_the_job("the raising of the limits", self._reporter.say):
            raise_soft_limits()
        signals.listen(plan.supervision.signals, agent.interrupt, agent.forward)
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, agent.window_changed)
        try:
            await self._take_part(agent)
        except JobEnded as ended:
            agent.report = Report(ended.ending, whole(roll_call_results(ended.ending), plan.preflight.skip))
        finally:
            self._forkserver.close()
            await agent.close()
            if self._probe_manager:
                await self._probe_manager.close()
        if self._problem and agent.report.ending.outcome == "host-lost":  # no retry would help
            ending = Ending.refused([self._problem, *agent.report.ending.findings])
            agent.report = replace(agent.report, ending=ending)
        debug(f"the outcome is {agent.report.ending.outcome}, with exit code {agent.report.ending.exit_code}")
        run_id = await self._recorder.end(agent.report)
        with sparing_the_job("the closing message", self._reporter.say):
            self._reporter.conclude(agent.report, run_id)
        await agent.await_output(self._reporter.consoles.caught_up())
        signals.outlast_termination()
        return agent.report

    async def _take_part(self, agent: Agent) -> None:
        joining = asyncio.create_task(self._join())
        await agent.until_interrupted(joining)
        if agent.interruption.done():
            joining.cancel()
            raise JobEnded(Ending.interrupted(agent.interruption.result(), socket.gethostname()))
        seat, found, probe_manager = joining.result()
        await agent.serve(seat.link, found, probe_manager)
        if seat.coordinating:
            await seat.coordinating
        if not ("known-issues" in self._plan.preflight.skip or self._plan.command.source or found.fault):
            with sparing_the_job("the record of the last good run", self._reporter.say):
                agent.report = self._consult_history(agent.report, found)

    def _consult_history(self, report: Report, found: NodeFacts) -> Report:
        """Remembers a good run, and tells a bad one what has changed since."""
        plan, ending = self._plan, report.ending
        vague = ("collective-", "hang-") if ending.outcome == "refused" else "hang-"
        codes = (finding.code for finding in report.findings[:1])
        has_unknown_cause = ending.outcome == "failed" or any(code.startswith(vague) for code in codes)
        key = f"{plan.command.identity} {plan.role}"
        flags = {flag.name: flag.describe() for flag in plan.flags}
        snapshot = last_good.take_snapshot(describe_job(plan, found), flags, found.script.digest)
        if ending.outcome == "ok" and report.run and not plan.preflight.only:
            last_good.remember(key, snapshot, report.run.id, os.environ)
        elif has_unknown_cause and "changed-since-last-good" not in plan.preflight.skip:
            changes = last_good.changes_since_last_good(key, snapshot, os.environ)
            return replace(report, remarks=(*report.remarks, changes)) if changes else report
        return report

    async def _join(self) -> tuple[rendezvous.Seat, NodeFacts, ProbeManager]:
        plan, began = self._plan, time.monotonic()
        found = await node_facts(plan, self._redactor)
        arrival = found.arrival
        if plan.rendezvous.nnodes == 1 and self._forkserver.hash_seed and not arrival.hash_seed:
            arrival = replace(arrival, hash_seed=str(self._forkserver.hash_seed))
        probe_manager = self._probe_manager = ProbeManager(plan, found, self._forkserver, self._reporter.say)
        if "reachability" not in plan.preflight.skip and not arrival.why_no_probe:
            probe_manager.begin_loading()
        problem = arrival.script.problem if isinstance(arrival.script, ScriptFacts) else None
        if problem and plan.rendezvous.nnodes > 1 and "symmetry" not in plan.preflight.skip:
            self._problem = problem
            # The others must hear of it too, and they may be minutes away.
            what = "this node" if plan.rendezvous.elasticity else "the job"
            headline = problem.message.splitlines()[0]
            reminder = f"{headline}; {what} will be refused when the others have joined"
            asyncio.get_running_loop().call_later(2, self._reporter.say, reminder)
        seat = await rendezvous.join(plan, self._reporter.say)
        debug(f"this launcher {'coordinates' if seat.coordinating else 'has joined'} the job")
        patience = max(0.0, plan.rendezvous.join_timeout - (time.monotonic() - began))
        arrival = replace(arrival, is_coordinator=seat.coordinating is not None, patience=patience)
        return seat, replace(found, arrival=arrival), probe_manager
