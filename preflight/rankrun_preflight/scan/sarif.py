"""Findings as SARIF 2.1.0, which code hosts show beside the source."""

import os
import pathlib
import urllib.parse
from collections.abc import Sequence
from typing import Any

from rankrun_preflight.findings import Finding, Location
from rankrun_preflight.scan import CODES
from rankrun_preflight.scan.baseline import fingerprint


def to_sarif(findings: Sequence[Finding], version: str) -> dict[str, Any]:
    rules = [{"id": code, "shortDescription": {"text": text}} for code, text in CODES.items()]
    driver = {"name": "rankrun", "version": version, "rules": rules}
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "results": [_result(finding) for finding in findings]}],
    }


def _result(finding: Finding) -> dict[str, Any]:
    first, *related = finding.locations
    text = finding.message.removeprefix(f"{first}: ") + f"\nFix: {finding.fix}" * bool(finding.fix)
    return {
        "ruleId": finding.code,
        "level": finding.severity,
        "message": {"text": text.replace("[", "\\[").replace("]", "\\]")},  # else they would be links
        "locations": [_location(first)],
        "relatedLocations": [{"id": number, **_location(each)} for number, each in enumerate(related, 1)],
        "partialFingerprints": {"rankrun/v1": fingerprint(finding)},
    }


def _location(place: Location) -> dict[str, Any]:
    is_absolute = os.path.isabs(place.file)
    uri = pathlib.Path(place.file).as_uri() if is_absolute else urllib.parse.quote(os.fsencode(place.file))
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": place.line}}}
