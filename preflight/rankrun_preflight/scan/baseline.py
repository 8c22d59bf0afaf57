"""Baselines: files of the findings that a project has accepted. An entry stays valid when its lines move."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

from rankrun_preflight.findings import Finding
from rankrun_preflight.userfiles import UnreadableFileError, parse_json, read_text

FORMAT = 1
_MAX_BYTES = 16 << 20
_KEYS = ("code", "file", "fingerprint")


def fingerprint(finding: Finding) -> str:
    """A hash of the source lines that the finding quotes, without their locations and white space."""
    quoted = (
        line.strip().partition("  ")[2] for line in finding.message.splitlines() if line.startswith("  ")
    )
    return hashlib.sha256("".join("".join(quoted).split()).encode()).hexdigest()[:16]


def baseline_of(findings: Iterable[Finding], path: str) -> dict[str, Any]:
    """The baseline that accepts these findings, to be written to `path` as JSON."""
    entries = sorted(_entry(finding, path) for finding in findings)
    return {"format": FORMAT, "findings": [dict(zip(_KEYS, entry, strict=True)) for entry in entries]}


def without_accepted(findings: Iterable[Finding], path: str) -> tuple[Finding, ...]:
    """The findings that the baseline at `path` does not list. Raises `UnreadableFileError`.

    Each entry accepts one finding, so a second copy of the same code is reported.
    """
    accepted, new = _read(path), []
    for finding in findings:
        accepted[entry := _entry(finding, path)] -= 1
        if accepted[entry] < 0:
            new.append(finding)
    return tuple(new)


def _entry(finding: Finding, path: str) -> tuple[str, ...]:
    file = os.path.relpath(finding.locations[0].file, os.path.dirname(os.path.abspath(path)))
    return finding.code, file, fingerprint(finding)


def _read(path: str) -> Counter[tuple[str, ...]]:
    text = read_text(path, _MAX_BYTES)
    document: Any = parse_json(text, path)
    try:
        version = document["format"]
        if str(version) == str(FORMAT):
            return Counter(tuple(entry[key] for key in _KEYS) for entry in document["findings"])
    except (LookupError, TypeError) as error:
        raise UnreadableFileError(f"{path} is not a baseline; write one with --write-baseline") from error
    raise UnreadableFileError(f"{path}: this rankrun reads format {FORMAT}, not {version!r}")
