"""Carries out a plan in this process, from the first signal handler to the last line of output."""

import asyncio
import signal
import socket
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from rankrun._version import __version__
from rankrun.checks import enabled_checks
from rankrun.checks.known_issues import compare_with_last_good, last_good_rhythm
from rankrun.checks.node_facts import NodeFacts, gather_node_facts
from rankrun.checks.preflight import complete_results, rendezvous_results
from rankrun.checks.probe_manager import ProbeManager
from rankrun.core.plan import Plan
from rankrun.core.report import JobEnded, JobResult, Report
from rankrun.job import rendezvous
from rankrun.job.agent import Agent
from rankrun.job.deputy import speaks_before_joining
from rankrun.ranks import signals
from rankrun.ranks.forkserver import Forkserver
from rankrun.ranks.output.console import Consoles
from rankrun.ranks.output.reporter import Reporter
from rankrun.runs.recorder import RunRecorder
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import debug, guard_and_report, use_redactor
from rankrun_preflight.hardware import raise_soft_limits
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.script import ScriptFacts

if TYPE_CHECKING:
    from rankrun.job.requeue import Requeuer

_SCRIPT_PROBLEM_NOTICE_SECONDS = 2


def launch(
    plan: Plan,
    recorder: RunRecorder,
    reporter: Reporter | None = None,
    forkserver: Forkserver | None = None,
    requeuer: "Requeuer | None" = None,
) -> Report:
    """Runs this node's part of the job, and returns the final report."""
    reporter = reporter or Reporter(
        Consoles(), plan.report_mode, plan.preflight.only, plan.flags, bool(plan.wrapped)
    )
    return asyncio.run(_Launcher(plan, reporter, recorder, forkserver or Forkserver(plan), requeuer).run())


class _Launcher:
    def __init__(
        self,
        plan: Plan,
        reporter: Reporter,
        recorder: RunRecorder,
        forkserver: Forkserver,
        requeuer: "Requeuer | None",
    ) -> None:
        self._plan, self._reporter, self._recorder = plan, reporter, recorder
        flags = {flag.name: str(flag.value) for flag in plan.flags}
        secrets = {**plan.environment, **flags, "RANKRUN_TOKEN": plan.token or ""}
        self._redactor = Redactor({})
        with guard_and_report("the search for secrets", reporter.say):
            self._redactor = Redactor(secrets, plan.command.arguments)
            use_redactor(self._redactor)
        self._forkserver, self._requeuer = forkserver, requeuer
        self._probe_manager: ProbeManager | None = None
        self._script_problem: Finding | None = None

    async def run(self) -> Report:
        plan = self._plan
        nothing_checked = Report(JobResult.refused(), complete_results({}, plan.preflight.skip))
        on_attempt = self._requeuer.on_attempt if self._requeuer else None
        agent_class: type[Agent] = Agent
        if plan.wrapped:
            from rankrun.job.wrap_agent import WrapAgent

            agent_class = WrapAgent
        agent = agent_class(plan, self._reporter, self._recorder, self._redactor, nothing_checked, on_attempt)
        debug(f"rankrun {__version__} on {sys.executable} starts {plan.nproc} ranks here")
        debug(f"the command is {plan.command.python} {plan.command.target} {self._redactor.arguments}")
        with guard_and_report("the raising of the limits", self._reporter.say):
            raise_soft_limits()
        signals.listen(plan.supervision.signals, agent.interrupt, agent.forward)
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, agent.window_changed)
        try:
            await self._run_agent(agent)
            stands_in = agent.stands_in
        except JobEnded as ended:
            stands_in = speaks_before_joining(plan, ended.ending.outcome)
            agent.report = Report(
                ended.ending, complete_results(rendezvous_results(ended.ending), plan.preflight.skip)
            )
        finally:
            self._forkserver.close()
            await agent.close()
            if self._probe_manager:
                await self._probe_manager.close()
        if stands_in:
            self._speak_for_the_job(agent.report.ending)
        if self._script_problem and agent.report.ending.outcome == "host-lost":
            # That exit code would invite a retry, which cannot help.
            ending = JobResult.refused([self._script_problem, *agent.report.ending.findings])
            agent.report = replace(agent.report, ending=ending)
        debug(f"the outcome is {agent.report.ending.outcome}, with exit code {agent.report.ending.exit_code}")
        if self._requeuer:
            agent.report = await self._requeuer.decide(agent.report, agent.has_verdict, agent.is_deputy)
        run_id = await self._recorder.end(agent.report)
        with guard_and_report("the closing message", self._reporter.say):
            if not (plan.wrapped and plan.wrapped.is_reported):
                self._reporter.conclude(agent.report, run_id)
        await agent.flush_output(self._reporter.consoles.caught_up())
        signals.ignore_sigterm()
        return agent.report

    def _speak_for_the_job(self, ending: JobResult) -> None:
        """Takes the place of a coordinator that is lost, or was never found."""
        self._recorder.open_receivers()
        if ending.outcome == "host-lost" and not self._plan.prints_messages:
            self._reporter.consoles.show(ending.findings[0].render())

    async def _run_agent(self, agent: Agent) -> None:
        joining = asyncio.create_task(self._join())
        await agent.until_interrupted(joining)
        if agent.interruption.done():
            joining.cancel()
            raise JobEnded(JobResult.interrupted(agent.interruption.result(), socket.gethostname()))
        joined, facts, probe_manager = joining.result()
        if self._requeuer and joined.coordinator:
            self._requeuer.lead(self._reporter)
        await agent.serve(joined.link, facts, probe_manager)
        if joined.coordinator:
            await joined.coordinator
        with guard_and_report("the record of the last good run", self._reporter.say):
            agent.report = compare_with_last_good(self._plan, facts, agent.report)

    async def _join(self) -> tuple[rendezvous.Joined, NodeFacts, ProbeManager]:
        """Gathers this node's facts, and connects to the coordinator or becomes it."""
        plan, began = self._plan, time.monotonic()
        facts = await gather_node_facts(plan, self._redactor)
        info = facts.info
        if plan.rendezvous.nnodes == 1 and self._forkserver.hash_seed and not info.hash_seed:
            info = replace(info, hash_seed=str(self._forkserver.hash_seed))
        probe_manager = self._probe_manager = ProbeManager(plan, facts, self._forkserver, self._reporter.say)
        if not info.why_no_probe and any(spec.uses_framework for spec in enabled_checks(plan)):
            probe_manager.begin_loading()
        if plan.rendezvous.nnodes > 1 and isinstance(info.script, ScriptFacts) and info.script.problem:
            self._announce_script_problem(info.script.problem)
        with guard_and_report("the record of the last good run", self._reporter.say):
            info = replace(info, last_good_rhythm=await last_good_rhythm(plan))
        joined = await rendezvous.join(plan, self._reporter.say)
        debug(f"this launcher {'coordinates' if joined.coordinator else 'has joined'} the job")
        seconds_left = max(0.0, plan.rendezvous.join_timeout - (time.monotonic() - began))
        info = replace(info, is_coordinator=joined.coordinator is not None, join_seconds_left=seconds_left)
        info = replace(info, receivers=self._recorder.receiver_options)
        return joined, replace(facts, info=info), probe_manager

    def _announce_script_problem(self, problem: Finding) -> None:
        """Tells the user early. The refusal itself waits for the other nodes, which may take minutes."""
        from rankrun.checks import symmetry

        if symmetry.NAME in self._plan.preflight.skip:  # that is the check that would refuse the job
            return
        self._script_problem = problem
        what = "this node" if self._plan.rendezvous.elasticity else "the job"
        text = f"{problem.message.splitlines()[0]}; {what} will be refused when the others have joined"
        asyncio.get_running_loop().call_later(_SCRIPT_PROBLEM_NOTICE_SECONDS, self._reporter.say, text)
