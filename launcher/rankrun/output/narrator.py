"""What rankrun itself says about a job, each thing once."""

from rankrun.output.console import Consoles
from rankrun.plan import Plan
from rankrun.process.environment import Place
from rankrun.report import Report
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_ranks


class Narrator:
    def __init__(self, plan: Plan, consoles: Consoles) -> None:
        self.consoles = consoles
        self.say = consoles.say
        self._plan = plan
        self._place: Place | None = None
        self._shown: set[Finding] = set()

    def assigned(self, place: Place) -> None:
        self._place = place
        for flag in self._plan.flags:
            if beyond := {rank for rank in flag.gate or () if rank >= place.run.world_size}:
                self.say(f"the gate of {flag.name} names {name_ranks(beyond)}, which this job does not have")

    def progress(self, report: Report) -> None:
        self._show_new_findings(report)
        if not report.restarts:
            self.say(f"starting {self._job()}: {_checks(report)}")

    def conclude(self, report: Report) -> None:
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
    return ", ".join(
        f"{check.name} {check.status}" + (f" ({check.note})" if check.note else "") for check in report.checks
    )
