"""What rankrun itself says about a job, each thing once."""

from collections.abc import Collection

from rankrun.output.console import Consoles
from rankrun.plan import Plan
from rankrun.process.environment import Place
from rankrun.process.stale import REPLACED
from rankrun.report import NOT_REACHED, Report
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.ranksets import name_ranks


class Narrator:
    def __init__(self, plan: Plan, consoles: Consoles) -> None:
        self.consoles = consoles
        self.say = consoles.say
        self._plan = plan
        self._place: Place | None = None
        self._shown: set[Finding] = set()

    def assigned(self, place: Place, stale: Collection[str]) -> None:
        self._place = place
        if stale:
            hint = "; keep one with --env NAME" * bool(set(stale) - REPLACED)
            self.say(
                f"dropped stale rank variables, which do not fit this job: {', '.join(sorted(stale))}{hint}"
            )
        for flag in self._plan.flags:
            if beyond := {rank for rank in flag.gate or () if rank >= place.run.world_size}:
                self.say(f"the gate of {flag.name} names {name_ranks(beyond)}, which this job does not have")

    def progress(self, report: Report) -> None:
        self._show_new_findings(report)
        if not report.restarts:
            self.say(f"starting {self._job()}: {_checks(report)}")

    def conclude(self, report: Report) -> None:
        if self._plan.command.source:  # `spawn` raises what there is to say
            return
        self._show_new_findings(report)
        if report.ending.outcome == "refused":
            self.say(f"refused, and no rank was started: {_checks(report)}")
        elif report.ending.outcome == "ok" and self._plan.preflight.only:
            self.say(f"checked {self._job()}: {_checks(report)}")

    def _show_new_findings(self, report: Report) -> None:
        for finding in report.findings:
            if finding not in self._shown:
                self._shown.add(finding)
                text = finding.render()
                self.consoles.show(f"{text}\n" if "\n" in text else text)

    def _job(self) -> str:
        if self._place is None:
            return "the job"
        run, node = self._place.run, self._place.node
        here = f" (node {node.node_rank} of {run.nnodes} here: {name_ranks(node.ranks)})" * (run.nnodes > 1)
        return f"{run.world_size} rank{'s' * (run.world_size != 1)} on {run.hosts}{here}"


def _checks(report: Report) -> str:
    """On one line: what was never reached or asked for is in the report."""
    made = [check for check in report.checks if check.status != "skipped" and check.note != NOT_REACHED]
    return ", ".join(f"{check.name} {check.status}{_aside(check)}" for check in made) or "no checks were made"


def _aside(check: CheckResult) -> str:
    says_little = check.status == "pass" and check.name == "known-issues"
    return f" ({check.note})" if check.note and not says_little else ""
