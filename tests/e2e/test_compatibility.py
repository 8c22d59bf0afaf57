"""The real command ends as released ones did, and reads the whole of the files that they wrote or read."""

import html
import json
import shutil

import pytest

from harness import ROOT
from harness.launching import free_port
from harness.released import RELEASED, released

OUTCOMES = released("outcomes.json")
RUN_DIRECTORY = ROOT / "tests/e2e/runs/data/format-1"


@pytest.fixture(autouse=True)
def with_the_released_files(lab):
    shutil.copytree(RELEASED / "files", lab.folder, dirs_exist_ok=True)


def key_paths(value, prefix=""):
    """Yields every key of a JSON value, such as findings.locations.line."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield prefix + key
            yield from key_paths(member, f"{prefix}{key}.")
    elif isinstance(value, list):
        for member in value:
            yield from key_paths(member, prefix)


@pytest.mark.parametrize("name", OUTCOMES)
def test_exit_codes_outcomes_and_the_keys_of_reports(lab, name):
    record = OUTCOMES[name]
    job = lab.run(record["arguments"].format(port=free_port()), exits=record["exit_code"])
    if "outcome" in record:
        report = json.loads(job.out) if "--json" in record["arguments"] else job.report
        assert (report["outcome"], report["exit_code"]) == (record["outcome"], record["exit_code"])
        assert [each["code"] for each in report["findings"] if each["severity"] == "error"] == record[
            "errors"
        ]
        assert set(record["keys"]) <= set(key_paths(report))


def test_a_job_file_with_all_the_files_that_it_names(lab):
    job = lab.run("--config job.toml --dry-run", env={"RANKRUN_REPORT": ""})
    assert job.err == ""
    assert "train.py --lr 0.1" in job.out


def test_a_known_issues_file(lab):
    job = lab.run("check --known-issues issues.toml train.py --lr 0.1", exits=78, env={"SITE": "old1"})
    refusal, warning = (each for each in job.report["findings"] if each["code"].startswith("site-"))
    assert (refusal["code"], refusal["severity"], refusal["fix"]) == ("site-refusal", "error", "lower it.")
    assert (warning["code"], warning["severity"]) == ("site-warning", "warning")
    assert warning["message"].startswith("the site is old")
    assert "https://wiki.example.com/site" in warning["message"]


def test_a_scan_table_and_a_baseline(lab):
    scan = "scan --knowledge table.toml divergent.py"
    findings = json.loads(lab.run(f"{scan} --json", exits=1).out)["findings"]
    assert [each["locations"][0]["line"] for each in findings] == [8, 13]
    lab.run(f"{scan} --baseline baseline.json")
    lab.run(f"{scan} --write-baseline again.json")
    assert json.loads((lab.folder / "again.json").read_text()) == released("files/baseline.json")


def test_a_report(lab):
    copy = shutil.copy(RUN_DIRECTORY / "report.json", lab.folder / "old.json")
    assert json.loads(lab.run("explain --json old.json").out) == json.loads(copy.read_text())


def test_a_run_directory(lab):
    report, run, view = (
        json.loads((RUN_DIRECTORY / f"{name}.json").read_text()) for name in ("report", "run", "scene")
    )
    assert json.loads(lab.run("explain --json --html page.html", RUN_DIRECTORY).out) == report
    expected = [run["id"], run["command"], view["slowest"]]
    for lane in view["lanes"]:
        expected += [lane["hosts"], lane["doing"]]
        expected += [frame[key] for frame in lane["stack"] for key in ("function", "text")]
        expected += [step[key] for step in lane["steps"] for key in ("operation", "detail", "site")]
    page = html.unescape((lab.folder / "page.html").read_text())
    assert [text for text in expected if text not in page] == []
