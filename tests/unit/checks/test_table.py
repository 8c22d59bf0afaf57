"""The table of checks, and the code that runs them."""

import asyncio
import subprocess
import sys
from dataclasses import is_dataclass

import pytest

from rankrun.checks import TABLE
from rankrun.checks.preflight import NodeChecks, apply_skip_and_strict
from rankrun.protocol.messages import CheckRequest
from rankrun_preflight.findings import CheckResult, Finding


def test_reading_the_table_imports_no_check():
    script = "import sys, rankrun.checks; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in modules if name.startswith(("rankrun.checks.", "asyncio"))] == []


def test_the_checks_do_not_import_what_only_several_nodes_or_a_baseline_need():
    script = "import sys, rankrun.checks as c; [row.create() for row in c.TABLE]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unwanted = "scan.baseline reachability.mesh reachability.network symmetry.environment symmetry.files"
    unwanted += " symmetry.machine symmetry.modules"
    assert {f"rankrun_preflight.{name}" for name in unwanted.split()}.isdisjoint(modules)
    assert "rankrun.checks.mesh" not in modules


@pytest.mark.parametrize("spec", TABLE, ids=lambda spec: spec.name)
def test_each_row_leads_to_a_check_whose_requests_are_dataclasses(spec):
    requests = spec.create().requests
    assert all(map(is_dataclass, requests))
    assert len({request.__name__ for request in requests}) == len(requests)


@pytest.mark.parametrize(
    ("check", "kind", "body"),
    [
        ("no-such-check", "ReadClock", {}),
        ("memory", "ReadClock", {}),
        ("reachability", "Dialled", {"attempts": []}),
        ("symmetry", "ClockRead", {"time": 0}),
        ("symmetry", "GetDetails", {"topics": [1]}),
        ("symmetry", "WriteMarkers", {"token": "not a token"}),
    ],
    ids=[
        "unknown check",
        "another check's request",
        "a mesh reply",
        "a reply",
        "wrong type",
        "invalid value",
    ],
)
def test_an_agent_answers_only_valid_requests_that_the_check_declares(check, kind, body):
    with pytest.raises((LookupError, ValueError)):
        asyncio.run(NodeChecks().answer(CheckRequest(check, kind, body), node=None))


def test_skipping_a_finding_does_not_hide_what_was_not_checked():
    found = tuple(Finding(code, "warning", "") for code in ("clock-differs", "file-differs"))
    result = apply_skip_and_strict(
        CheckResult("symmetry", "unchecked", found, "no answer"), ["clock-differs"], False
    )
    assert result == CheckResult("symmetry", "unchecked", found[1:], "no answer")
