"""The doctor's rows. Each is a pure function of what a launch reported and printed."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rankrun.core.report import EXIT_DIVERGED, NOT_REACHED
from rankrun.core.tracebacks import summary
from rankrun.doctor.runner import Result
from rankrun_preflight.findings import Location
from rankrun_preflight.hardware.facts import counted
from rankrun_preflight.ranksets import name_ranks

MEMORY_TOLERANCE = 0.10
_REPORT_IT = "run `RANKRUN_DEBUG=1 rankrun doctor` for a debug log, and put its output in a bug report."
# These refuse a job on devices that others are using, which is no fault of the host or of rankrun.
_IN_USE = ("device-held", "tpu-lock-held")
# The checks of the healthy launch that have a row of their own, or nothing to check.
_NOT_THE_JOBS = ("devices", "reachability", "memory")
# Empty lines, the debug log and C++ stacks would push the cause out of the end of the output.
_NOISE = re.compile(r"\s*$|rankrun debug |frame #\d")
# The reasons for which a start is meant to be cold. Any other is a fault.
_COLD_BY_DESIGN = re.compile(
    "^the imports |LD_PRELOAD|device backend|not an installed module|not a plain interpreter|is traced"
    "|usercustomize|runs in each process"
)


@dataclass(frozen=True)
class Row:
    """`result` is what happened. Only a failure has the fields after it."""

    name: str
    status: Literal["pass", "fail", "left-out"]
    result: str
    expected: str = ""
    advice: str = ""
    output: str = ""


def left_out(name: str, reason: str) -> Row:
    return Row(name, "left-out", reason)


def broken(name: str, fault: str) -> Row:
    return Row(name, "fail", f"the doctor itself broke: {fault}", "the test runs.", _REPORT_IT)


def no_interpreter(problem: str) -> Row:
    advice = f"check PYTHON_EXEC, if it is set. Otherwise {_REPORT_IT}"
    return Row("versions", "fail", problem, "the ranks' Python says which packages it has.", advice)


def judge_versions(result: Result, packages: Sequence[str], installed: Collection[str], untested: int) -> Row:
    """An `untested` release is a note, and no failure."""
    name, named = "versions", " and ".join(packages)
    missing = next((f"{package} is not installed" for package in packages if package not in installed), "")
    if missing or result.exit_code != 0:
        advice = f"install or repair {named} in this environment, or choose a framework with --runtime."
        return _failed(name, result, f"Python can import {named}.", missing, advice)
    if untested:
        return Row(
            name, "pass", f"{packages[0]} loads, but see the note on {counted(untested, 'untested release')}"
        )
    return Row(name, "pass", "rankrun is tested with these releases")


def judge_devices(result: Result, unreadable: bool, offered: int, seen: int) -> Row:
    """The framework was `offered` so many of the GPUs that the check reads, and has `seen` so many."""
    name, expected = "device check", "the check reads this host's devices, and finds nothing wrong."
    status, note = _check(result, "devices")
    errors = [finding for finding in _findings(result, "error") if finding["code"] not in _IN_USE]
    if status == "unchecked" and unreadable:
        return left_out(name, note)
    if status == "unchecked":
        return _failed(name, result, expected, f"the check was not made: {note}")
    if not status or errors:
        return _failed(name, result, expected, advice=_fix(errors))
    if seen != offered:
        expected = f"the framework sees the {counted(offered, 'GPU')} that rankrun found for it."
        driver = "compare the CUDA version above with the one in nvidia-smi; the driver may be too old."
        happened = f"the framework sees {counted(seen, 'GPU')}, not {offered}"
        return Row(name, "fail", happened, expected, driver if seen < offered else _REPORT_IT)
    return Row(name, "pass", f"found {note}")


def reached_the_probe(result: Result) -> bool:
    status, note = _check(result, "reachability")
    return status not in ("", "skipped") and note != NOT_REACHED


def judge_probe(result: Result, backend: str, ranks: int) -> Row:
    """`backend` is the one that it must have used, by the probe's name for it."""
    name, expected = "probe", f"a trial all-reduce works on {backend}."
    status, note = _check(result, "reachability")
    if not reached_the_probe(result):
        return left_out(name, "the healthy job's launch did not get that far")
    if status == "unchecked":
        return _failed(name, result, expected, f"the probe was not made: {note}")
    # A launch goes on after a failed probe, with a warning, if the script might work all the same.
    symptoms = [
        finding
        for finding in result.report["findings"]
        if re.fullmatch("collective-(failed|timeout|wrong)|cpu-fallback|world-split", finding["code"])
    ]
    if status == "fail" or symptoms:
        causes = symptoms or _findings(result, "error")
        return _failed(name, result, expected, _headline(causes[0]), _fix(causes))
    if note.lower() != backend.lower():
        return _failed(name, result, expected, f"the probe ran on {note}")
    return Row(name, "pass", f"a trial all-reduce worked on {backend}, with {counted(ranks, 'rank')}")


def judge_warm_start(result: Result) -> Row:
    name = "warm start"
    if not (starts := {str(line["start"]) for line in result.printed}):
        return left_out(name, "no rank of the healthy job got far enough to tell")
    if starts == {"warm"}:
        return Row(name, "pass", "every rank was forked from one import of the framework")
    reason = min(starts - {"warm"}).removeprefix("cold: ")
    if _COLD_BY_DESIGN.search(reason):
        return left_out(name, f"ranks start cold here, which is only slower: {reason}")
    advice = f"jobs still run, and start more slowly. Please {_REPORT_IT}"
    return _failed(name, result, "the ranks start warm.", f"they started cold: {reason}", advice)


def judge_healthy(result: Result, ranks: int, backend: str) -> Row:
    """Without a `backend`, the ranks do not communicate."""
    name, expected = "healthy job", "every check is made, every rank finishes, and rankrun exits with 0."
    if result.exit_code != 0 or result.report.get("outcome") != "ok":
        refusals = _findings(result, "error") if result.report.get("outcome") == "refused" else []
        return _failed(name, result, expected, advice=_fix(refusals))
    if missing := set(range(ranks)) - {line["rank"] for line in result.printed}:
        return _failed(name, result, expected, f"no output came from {name_ranks(missing)}")
    right = ranks * (ranks + 1) // 2
    if backend and (wrong := [line["sum"] for line in result.printed if line["sum"] != right]):
        return _failed(name, result, f"the ranks' sum is {right}.", f"the ranks' sum was {wrong[0]:g}")
    # The scan compares ranks' collectives, so it needs both.
    excused = _NOT_THE_JOBS if backend and ranks > 1 else (*_NOT_THE_JOBS, "scan")
    for check, status in result.report["checks"].items():
        if status == "unchecked" and check not in excused:
            return _failed(
                name, result, expected, f"the {check} check was not made: {_check(result, check)[1]}"
            )
    return Row(
        name, "pass", f"{counted(ranks, 'rank')} ran to the end{', with the right sum' * bool(backend)}"
    )


def judge_deadlock(result: Result, rank: int, planted: Location) -> Row:
    name, verdict = "planted deadlock", _verdict("collective-mismatch", [rank], planted)
    if result.exit_code != EXIT_DIVERGED or _cause(result) != verdict:
        expected = f"the job is stopped with exit code {EXIT_DIVERGED}, as {verdict}."
        return _failed(name, result, expected, _other_verdict(result))
    return Row(name, "pass", f"stopped as {verdict}")


def judge_oom(result: Result, rank: int, planted: Location, error: str) -> Row:
    """`error` is a pattern for what the framework raises."""
    name, verdict = "planted OOM", _verdict("rank-raised", [rank], planted)
    expected = f"the job fails with exit code 1, as {verdict}, and shows the rank's own out-of-memory error."
    if result.exit_code != 1 or _cause(result) != verdict:
        return _failed(name, result, expected, _other_verdict(result))
    # Only the last exception counts: one of ours would have the user's above it.
    raised = summary(_findings(result, "error")[0]["message"].partition("\n")[2])
    if not re.search(error, raised):
        return _failed(name, result, expected, f"the error was {raised}")
    if raised not in result.stderr:
        return _failed(name, result, expected, "the error was not printed")
    return Row(name, "pass", f"traced to rank {rank} at {planted}, with its own {_type(raised)}")


def judge_memory(estimate: Result, step: Result) -> Row:
    name = "memory estimate"
    if "memory" not in estimate.report:
        return _failed(name, estimate, "rankrun memory gives an estimate.", _check(estimate, "memory")[1])
    if step.exit_code != 0 or not step.printed:
        return _failed(name, step, "a small training step runs.")
    estimated, measured = estimate.report["memory"]["expected"]["bytes"]["peak"], step.printed[0]["peak"]
    error = estimated / measured - 1
    result = (
        f"{estimated / 2**20:.0f} MiB estimated, {measured / 2**20:.0f} MiB measured: "
        f"{error:+.1%} (tolerance {MEMORY_TOLERANCE:.0%})"
    )
    if abs(error) <= MEMORY_TOLERANCE:
        return Row(name, "pass", result)
    expected = f"the estimate is within {MEMORY_TOLERANCE:.0%} of the peak of the step's tensors."
    return Row(
        name, "fail", result, expected, f"if the check refuses a job, use --skip memory. Please {_REPORT_IT}"
    )


def warnings_of(result: Result) -> list[str]:
    """The headlines of those of a launch's findings that fail no row."""
    findings = result.report.get("findings", ())
    return [_headline(each) for each in findings if each["severity"] == "warning" or each["code"] in _IN_USE]


def what_happened(result: Result) -> str:
    if result.exit_code is None:
        return f"it did not end within {result.seconds:g} s"
    if errors := _findings(result, "error"):
        return _headline(errors[0])
    last_line = "".join(_output(result).splitlines()[-1:]).strip()
    return f"it exited with {result.exit_code}{f': {last_line}' if result.exit_code and last_line else ''}"


def _failed(name: str, result: Result, expected: str, happened: str = "", advice: str = "") -> Row:
    if result.exit_code is None or any(each["code"] == "hang-timeout" for each in _findings(result, "error")):
        advice = f"if this machine is only slow or busy, raise --timeout. Otherwise {_REPORT_IT}"
    return Row(
        name, "fail", happened or what_happened(result), expected, advice or _REPORT_IT, _output(result)
    )


def _output(result: Result) -> str:
    return "\n".join(line for line in result.stderr.splitlines() if not _NOISE.match(line))


def _check(result: Result, name: str) -> tuple[str, str]:
    return result.report.get("checks", {}).get(name, ""), result.report.get("check_notes", {}).get(name, "")


def _findings(result: Result, severity: str) -> list[Mapping[str, Any]]:
    return [finding for finding in result.report.get("findings", ()) if finding["severity"] == severity]


def _headline(finding: Mapping[str, Any]) -> str:
    return f"{finding['message'].splitlines()[0]} [{finding['code']}]"


def _fix(findings: Sequence[Mapping[str, Any]]) -> str:
    """A refusal may well be right about the machine, so its own fix comes first."""
    fix = findings[0]["fix"] if findings else ""
    return fix and f"{fix} If the finding is wrong, {_REPORT_IT}"


def _verdict(code: str, ranks: Sequence[int], at: Location | None) -> str:
    return f"{code} on {name_ranks(ranks) if ranks else 'no rank'} at {at or 'no line'}"


def _cause(result: Result) -> str:
    for finding in _findings(result, "error"):
        lines = (Location(os.path.basename(at["file"]), at["line"]) for at in finding["locations"])
        return _verdict(finding["code"], finding["ranks"], next(lines, None))
    return ""


def _other_verdict(result: Result) -> str:
    return f"it exited with {result.exit_code}, as {cause}" if (cause := _cause(result)) else ""


def _type(raised: str) -> str:
    return raised.partition(":")[0].rpartition(".")[2]
