"""Each row, judged from launches that were recorded on the CPU, and from those with one thing changed."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from rankrun.doctor import verdicts
from rankrun.doctor.runner import Result
from rankrun.doctor.steps import FRAMEWORKS
from rankrun.doctor.verdicts import Table
from rankrun_preflight.findings import Location
from rankrun_preflight.redaction import Redactor

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
JUDGES = {
    "devices": ("check", lambda result: verdicts.judge_devices(result, False, 0, 0)),
    "probe": ("healthy", lambda result: verdicts.judge_probe(result, "gloo", 3)),
    "warm": ("healthy", verdicts.judge_warm_start),
    "healthy": ("healthy", lambda result: verdicts.judge_healthy(result, 3, "gloo")),
    "deadlock": (
        "deadlock",
        lambda result: verdicts.judge_deadlock(result, 2, Location("torch_deadlock.py", 20)),
    ),
    "oom": (
        "oom",
        lambda result: verdicts.judge_oom(
            result, 2, Location("torch_oom.py", 15), FRAMEWORKS["torch"].oom_error
        ),
    ),
    "memory": ("step", lambda result: verdicts.judge_memory(recorded("memory"), result)),
}


def recorded(name, old="", new=""):
    """With `old` replaced by `new` wherever the JSON of the record has it."""
    text = json.dumps(RECORDED[name])
    assert old in text
    return Result(**json.loads(text.replace(old, new) if old else text))


def judged(row, old="", new=""):
    name, judge = JUDGES[row]
    return judge(recorded(name, old, new))


def with_finding(name, check, code, severity):
    result = recorded(name)
    finding = {"code": code, "severity": severity, "message": "it is so\nand why", "fix": "mend it."}
    status = "fail" if severity == "error" else "warn"
    report = {**result.report, "checks": {**result.report["checks"], check: status}, "findings": [finding]}
    if severity == "error":
        return replace(result, exit_code=78, stdout="", report={**report, "outcome": "refused"})
    return replace(result, report=report)


@pytest.mark.parametrize("row", JUDGES)
def test_what_was_recorded_passes(row):
    assert judged(row).status == "pass"


@pytest.mark.parametrize(
    ("row", "old", "new", "happened"),
    [
        ("devices", '"devices": "pass"', '"devices": "unchecked"', "the check was not made"),
        ("probe", '"reachability": "pass"', '"reachability": "unchecked"', "the probe was not made"),
        ("probe", '"reachability": "gloo"', '"reachability": "nccl"', "the probe ran on nccl"),
        ("warm", "warm", "cold: the forkserver could not fork", "cold: the forkserver could not fork"),
        ("healthy", '"exit_code": 0', '"exit_code": 70', "it exited with 70"),
        ("healthy", r"\"rank\": 1", r"\"rank\": 0", "no output came from rank 1"),
        ("healthy", "6.0", "5.0", "the ranks' sum was 5"),
        ("healthy", '"scan": "pass"', '"scan": "unchecked"', "the scan check was not made"),
        ("deadlock", '"ranks": [2]', '"ranks": [0, 1]', "on ranks 0-1"),
        ("deadlock", '"ranks": [2]', '"ranks": []', "on no rank"),
        ("deadlock", '"line": 20', '"line": 21', "at torch_deadlock.py:21"),
        ("deadlock", "collective-mismatch", "hang-timeout", "as hang-timeout"),
        ("deadlock", '"exit_code": 70', '"exit_code": 1', "it exited with 1"),
        ("deadlock", '"severity": "error"', '"severity": "warning"', "it exited with 70"),
        ("oom", '"ranks": [2]', '"ranks": [0]', "on rank 0"),
        ("oom", 'torch_oom.py", "line": 15', 'hook.py", "line": 15', "at hook.py:15"),
        ("oom", "DefaultCPUAllocator", "another", "the error was RuntimeError"),
        ("memory", "280169708", "320000000", "-13.0%"),
        ("memory", "280169708", "250000000", "+11.4%"),
        ("memory", '"exit_code": 0', '"exit_code": 1', "it exited with 1"),
    ],
)
def test_one_wrong_thing_fails_the_row(row, old, new, happened):
    failure = judged(row, old, new)
    assert (failure.status, bool(failure.expected), bool(failure.advice)) == ("fail", True, True)
    assert happened in failure.result


@pytest.mark.parametrize("row", JUDGES)
@pytest.mark.parametrize("result", [Result(None, seconds=5), Result(1, stderr="KeyError"), Result(0)])
def test_a_launch_that_hangs_crashes_or_says_nothing_never_passes(row, result):
    assert JUDGES[row][1](result).status == ("left-out" if row in ("probe", "warm") else "fail")


def test_an_error_of_ours_on_top_of_the_users_fails():
    result = recorded("oom")
    (finding,) = result.report["findings"]
    finding["message"] += "\nTraceback (most recent call last):\n  File 'x'\nValueError: ours"
    assert JUDGES["oom"][1](result).result == "the error was ValueError: ours"


def test_an_error_that_is_only_in_the_report_fails():
    assert JUDGES["oom"][1](replace(recorded("oom"), stderr="")).result == "the error was not printed"


@pytest.mark.parametrize("severity", ["error", "warning"])
def test_a_failed_probe_fails_even_if_the_launch_goes_on(severity):
    row = JUDGES["probe"][1](with_finding("healthy", "reachability", "collective-failed", severity))
    assert (row.status, row.result) == ("fail", "it is so [collective-failed]")
    assert row.advice.startswith("mend it.")


@pytest.mark.parametrize(
    ("code", "severity", "status"),
    [("gpu-lost", "error", "fail"), ("device-held", "error", "pass"), ("shm-small", "warning", "pass")],
)
def test_a_broken_device_fails_and_a_busy_one_is_a_note(code, severity, status):
    result = with_finding("check", "devices", code, severity)
    assert JUDGES["devices"][1](result).status == status
    assert verdicts.warnings_of(result) == ([] if status == "fail" else [f"it is so [{code}]"])


@pytest.mark.parametrize(("selected", "seen"), [(4, 0), (0, 2)])
def test_the_framework_must_see_the_gpus_that_the_check_does(selected, seen):
    assert verdicts.judge_devices(recorded("check"), False, selected, seen).status == "fail"


def test_devices_of_a_kind_that_is_not_read_are_left_out():
    result = recorded("check", '"devices": "pass"', '"devices": "unchecked"')
    assert verdicts.judge_devices(result, True, 0, 0).status == "left-out"


def test_a_start_that_is_meant_to_be_cold_is_left_out():
    row = judged("warm", "warm", "cold: LD_PRELOAD is set")
    assert (row.status, row.result.endswith("LD_PRELOAD is set")) == ("left-out", True)


@pytest.mark.parametrize(
    ("result", "installed", "untested", "status"),
    [
        (Result(0), ["torch"], 1, "pass"),
        (Result(0), [], 0, "fail"),
        (Result(1, stderr="ImportError: libcudnn.so"), ["torch"], 0, "fail"),
    ],
)
def test_an_untested_release_passes_and_one_that_does_not_load_fails(result, installed, untested, status):
    assert verdicts.judge_versions(result, ["torch"], installed, untested).status == status


def test_the_table_explains_a_failure_and_counts_what_was_left_out():
    rows = [
        judged("probe"),
        judged("deadlock", '"ranks": [2]', '"ranks": [0]'),
        verdicts.left_out("x", "why"),
    ]
    table = Table({"torch": "2.13"}, rows)
    text = " ".join(table.text().split())
    assert "x left out why" in text
    assert "FAIL: planted deadlock Expected: the job is stopped with exit code 70" in text
    assert "Happened: it exited with 70, as collective-mismatch on rank 0" in text
    assert "Try next: run `RANKRUN_DEBUG=1 rankrun doctor`" in text
    assert text.endswith("1 passed, 1 failed, 1 left out")
    assert (table.exit_code, Table({}, rows[::2]).exit_code) == (1, 0)


def test_a_secret_is_masked_before_its_line_is_cut():
    secret = "swordfish" * 3
    row = JUDGES["healthy"][1](Result(1, stderr=f"{'.' * 285}{secret}"))
    table = Table({"torch": secret}, [row], [secret]).for_sharing(Redactor({"HF_TOKEN": secret}).scrub)
    assert "swordfish" not in table.text() + json.dumps(table.to_json())
