"""`rankrun scan`."""

import json
import os
from collections.abc import Sequence
from typing import Any

from rankrun import __version__
from rankrun.config.options import JSON, Option, Typed
from rankrun.config.reporting import show
from rankrun.core.report import Ending, Report, UsageError, write_json
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.scan.baseline import baseline_of, without_accepted
from rankrun_preflight.scan.knowledge import Knowledge
from rankrun_preflight.scan.sarif import to_sarif
from rankrun_preflight.scan.scanning import Scan, scan
from rankrun_preflight.userfiles import UnreadableFileError

EXIT_FINDINGS = 1
OPTIONS = (
    JSON,
    Option("sarif", "FILE", str, "Write the findings as SARIF."),
    Option("baseline", "FILE", str, "Leave out the findings that this file accepts."),
    Option("write-baseline", "FILE", str, "Accept all present findings, in this file."),
    Option("knowledge", "FILE", str, "A table of your own rank queries and collectives.", kind="many"),
)


def command(typed: Typed, paths: Sequence[str]) -> int:
    """Find collectives that only some ranks reach, without running anything. Exits with 1 if there are any.

    A PATH is a Python file or a folder of them. Imports are followed within the project.
    """
    if not paths:
        raise UsageError("name what to scan, as in: rankrun scan train.py, or rankrun scan .")
    if missing := next((path for path in paths if not os.path.lexists(path)), None):
        raise UsageError(f"cannot find {missing}")
    sarif, accepting = _target(typed, "sarif"), _target(typed, "write_baseline")
    try:
        knowledge, baseline = Knowledge(typed.get("knowledge", ())), typed.get("baseline", [""])[-1]
        found = scan(paths, knowledge)
        if accepting:
            _write(baseline_of(found.findings, accepting), accepting)
        baseline = accepting or baseline
        findings = without_accepted(found.findings, baseline) if baseline else found.findings
    except UnreadableFileError as error:
        raise UsageError(str(error)) from error
    if sarif:
        _write(to_sarif(findings, __version__), sarif)
    result = CheckResult.of("scan", findings, _extent(found))
    report = Report(Ending("failed", EXIT_FINDINGS) if findings else Ending("ok", 0), (result,))
    show(json.dumps(report.to_json(), indent=2) if typed.get("json") else _text(result, found))
    return report.ending.exit_code


def _text(result: CheckResult, found: Scan) -> str:
    severities = [finding.severity for finding in result.findings]
    counts = [_count(severities.count(kind), kind) for kind in ("error", "warning") if kind in severities]
    accepted = len(found.findings) - len(result.findings)
    summary = f"{' and '.join(counts) or 'no findings'} in {result.note}"
    summary += f"; the baseline accepts {accepted}" * bool(accepted)
    return "\n\n".join([*(finding.render() for finding in result.findings), f"rankrun: {summary}"])


def _extent(found: Scan) -> str:
    return f"{_count(len(found.files), 'file')}, {_count(found.lines, 'line')}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _target(typed: Typed, key: str) -> str:
    """As in `rankrun scan --sarif train.py model.py`, an option may have swallowed a path."""
    path = typed.get(key, [""])[-1]
    if path.endswith(".py") or os.path.isdir(path):
        raise UsageError(
            f"--{key.replace('_', '-')} would overwrite {path}; give it a file of its own to write"
        )
    return path


def _write(document: dict[str, Any], path: str) -> None:
    try:
        write_json(document, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
