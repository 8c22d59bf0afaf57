"""Holds a job against the catalogue, and its compiler flags against each other."""

from dataclasses import replace

from rankrun_preflight.findings import CheckResult, Finding, Severity
from rankrun_preflight.known_issues.catalogue import Catalogue, Entry
from rankrun_preflight.known_issues.conditions import evidence
from rankrun_preflight.known_issues.contradictions import find_contradictions
from rankrun_preflight.known_issues.facts import Facts, Job
from rankrun_preflight.redaction import Redactor

NAME = "known-issues"
_MAX_FACTS = 8
_MAX_LINE = 400


def check_known_issues(job: Job, catalogue: Catalogue) -> CheckResult:
    facts = Facts(job)
    redactor = facts.redactor
    entries = [entry for entry in catalogue.entries if entry.enabled]
    findings = [finding for entry in entries if (finding := _judge(entry, facts))]
    findings += find_contradictions(job, facts.flags, redactor)
    shown = (replace(finding, message=_presentable(finding.message, redactor)) for finding in findings)
    return CheckResult.of(NAME, shown, f"{len(entries)} known issues, and the compiler flags")


def _judge(entry: Entry, facts: Facts) -> Finding | None:
    seen = evidence(entry.when, facts)
    if seen is None:
        return None
    proof = None if entry.refuse is None else evidence(entry.refuse, facts)
    seen += proof or []
    lines = [entry.message]
    if shown := list(dict.fromkeys(fact.shown.strip() for fact in seen if fact.shown)):
        more = f" and {len(shown) - _MAX_FACTS} more" if len(shown) > _MAX_FACTS else ""
        lines.append(f"Here: {', '.join(shown[:_MAX_FACTS])}{more}")
    if entry.source:
        lines.append(f"Source: {entry.source}")
    locations = tuple(dict.fromkeys(fact.location for fact in seen if fact.location))
    severity: Severity = "warning" if proof is None else "error"
    return Finding(entry.id, severity, "\n".join(lines), entry.fix, locations=locations)


def _presentable(message: str, redactor: Redactor) -> str:
    lines = redactor.scrub(message).split("\n")
    return "\n".join(line if len(line) <= _MAX_LINE else line[:_MAX_LINE] + "..." for line in lines)
