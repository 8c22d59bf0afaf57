"""What rankrun itself says about a job, each thing once."""

from collections.abc import Collection, Iterable

from rankrun.core.flags import Flag
from rankrun.core.plan import QUIET, ReportMode
from rankrun.core.report import NOT_REACHED, Report
from rankrun.ranks.output.console import Consoles
from rankrun.runtimes.environment import NodePosition
from rankrun.runtimes.stale_variables import REPLACED
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.ranksets import name_ranks


class Reporter:
    def __init__(
        self,
        consoles: Consoles,
        report_mode: ReportMode,
        check_only: bool = False,
        flags: Iterable[Flag] = (),
    ) -> None:
        self.consoles = consoles
        self._report_mode, self._check_only, self._flags = report_mode, check_only, flags
        self._place: NodePosition | None = None
        self._shown: set[Finding] = set()

    def say(self, text: str) -> None:
        if self._report_mode not in QUIET:
            self.consoles.say(text)

    def assigned(self, place: NodePosition, stale: Collection[str]) -> None:
        self._place = place
        if stale:
            hint = "; keep one with --env NAME" * bool(set(stale) - REPLACED)
            self.say(
                f"dropped stale rank variables, which do not fit this job: {', '.join(sorted(stale))}{hint}"
            )
        for flag in self._flags:
            if beyond := {rank for rank in flag.gate or () if rank >= place.run.world_size}:
                self.say(f"the gate of {flag.name} names {name_ranks(beyond)}, which this job does not have")

    def progress(self, report: Report) -> None:
        if self._report_mode not in QUIET:
            self._show_new(report.findings)
        if not report.restarts:
            self.say(f"starting {self._job(report)}: {_checks(report)}")

    def remark(self, finding: Finding) -> None:
        if self._report_mode not in QUIET:
            self._show_new([finding])

    def conclude(self, report: Report, run_id: str) -> None:
        """`run_id` is empty if no run folder was left here."""
        if self._report_mode == "deputy" and self._is_without_coordinator(report):
            self.consoles.show(report.ending.findings[0].render())
        if self._report_mode not in ("node", "job"):
            return
        self._show_new(report.findings)
        if report.ending.outcome == "diverged" and run_id:
            self.say(f"for the ranks' stacks and last collectives: rankrun explain {run_id}")
        elif report.ending.outcome == "refused":
            self.say(f"refused, and no rank was started: {_checks(report)}")
        elif report.ending.outcome == "ok" and self._check_only:
            self.say(f"checked {self._job(report)}: {_checks(report)}")

    def _is_without_coordinator(self, report: Report) -> bool:
        if report.ending.outcome != "host-lost":
            return False
        return self._place is None or self._place.coordinator_host in report.ending.findings[0].hosts

    def _show_new(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding not in self._shown:
                self._shown.add(finding)
                text = finding.render()
                self.consoles.show(f"{text}\n" if "\n" in text else text)

    def _job(self, report: Report) -> str:
        if (run := report.run) is None:
            return "the job"
        here = ""
        if self._place and self._report_mode == "node" and run.nnodes > 1:
            node = self._place.node
            here = f" (node {node.node_rank} of {run.nnodes} here: {name_ranks(node.ranks)})"
        return f"{run.world_size} rank{'s' * (run.world_size != 1)} on {run.hosts}{here}"


def _checks(report: Report) -> str:
    """On one line: what was never reached or asked for is in the report."""
    made = [check for check in report.checks if check.status != "skipped" and check.note != NOT_REACHED]
    return ", ".join(f"{check.name} {check.status}{_aside(check)}" for check in made) or "no checks were made"


def _aside(check: CheckResult) -> str:
    says_little = check.status == "pass" and check.name == "known-issues"
    return f" ({check.note})" if check.note and not says_little else ""
