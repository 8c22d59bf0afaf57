"""The jobs in tests/cases. A first line gives the ranks and the odd ones; `# cause` marks lines to name."""

import re

import pytest

from harness import CASES

FAULTY = sorted(path.stem for path in (CASES / "faulty").glob("*.py") if path.stem != "raise_then_clean_up")
# The others are run by the tests of the checks, of the runtimes and of delays.
HEALTHY = sorted(
    {path.stem for path in (CASES / "healthy").glob("*.py")}
    - {"train_ddp", "profile_everywhere_jax", "slow_checkpoint"}
)
ACROSS_HOSTS = ("mixed_dtypes", "jax_has_one_more_batch")


def header(case, key):
    return [int(number) for number in re.search(rf"{key}=([\d,]+)", case.read_text())[1].split(",")]


def assert_explained(job, case):
    causes = {n for n, line in enumerate(case.read_text().splitlines(), 1) if "# cause" in line}
    named = {place["line"] for place in job.cause["locations"] if place["file"] == str(case)}
    assert (job.report["outcome"], job.cause["severity"]) == ("diverged", "error"), job
    assert job.cause["ranks"] == header(case, "odd"), job
    assert causes & named, job
    assert any(f"{case.name}:{line} " in f"{job.cause['message']} ".replace(")", " ") for line in causes), job
    assert "Traceback" not in job.err, job


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_job_is_explained(lab, name):
    case = CASES / f"faulty/{name}.py"
    # With such a grace period, a rank whose SIGTERM handler never runs would outlast the test's patience.
    words = f"--no-preflight --shutdown-timeout 999 --nproc {header(case, 'ranks')[0]} {case}"
    assert_explained(lab.run(words, exits=70), case)
    assert lab.processes() == []


@pytest.mark.parametrize("name", ACROSS_HOSTS)
def test_a_faulty_job_is_explained_across_hosts(lab, ssh, name):
    case = CASES / f"faulty/{name}.py"
    job = ssh.start(lab, 0, f"--no-preflight {ssh.all} --html page.html {case}", "JAX_PLATFORMS=cpu").ends(70)
    assert_explained(job, case)
    assert job.cause["hosts"] == [ssh.names[rank + 1] for rank in header(case, "odd")]
    assert job.err.count(f"[{job.cause['code']}]") == 1
    assert "<table" in (lab.folder / "page.html").read_text()
    assert ssh.leftovers() == []


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_untouched(lab, name):
    case = CASES / f"healthy/{name}.py"
    job = lab.run(f"--no-preflight --nproc {header(case, 'ranks')[0]} {case}")
    # A busy machine may keep ranks waiting for long enough to be mentioned.
    assert [finding for finding in job.report["findings"] if finding["code"] != "ranks-waiting"] == []
    assert "watched" not in job.err
