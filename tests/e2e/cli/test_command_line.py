import json
import sys

import pytest

from rankrun import __version__


@pytest.mark.parametrize(
    "words", ["", "--nprocs 2 x.py", "--config none.toml", "memory x", "--report . x.py"]
)
def test_wrong_usage_is_one_line_and_exit_2(lab, words):
    job = lab.run(words, exits=2)
    assert (job.out, len(job.err.splitlines())) == ("", 1)


def test_help_and_version(lab):
    assert "--nproc-per-node" in lab.run("--help").out
    assert "--json" in lab.run("check --help").out
    assert lab.run("--version").out == f"rankrun {__version__}\n"


def test_a_dry_run_starts_nothing_and_hides_secrets(lab):
    lab.script("touch('ran')")
    job = lab.run("--dry-run --nproc 2 --flag fast --env HF_TOKEN=hunter22 job.py --api-key swordfish")
    assert "job.py --api-key" in job.out
    assert "fast = true" in job.out
    assert not any(secret in job.out for secret in ("hunter22", "swordfish"))
    assert not (lab.folder / "ran").exists()


@pytest.mark.parametrize("where", ["", "--hosts a,b"])
def test_a_dry_run_hides_a_secret_that_is_also_an_argument(lab, where):
    words = f"--dry-run {where} --flag api_key=swordfish1 job.py swordfish1 hunter2222"
    job = lab.run(words, env={"HF_TOKEN": "hunter2222"})
    assert "job.py" in job.out
    assert not any(secret in job.out for secret in ("hunter2222", "swordfish1"))


def test_an_option_that_consumed_the_script_is_named(lab):
    assert "--log-dir: it needs a value before job.py" in lab.run("--log-dir job.py", exits=2).err


def test_check_prints_the_report_and_starts_nothing(lab):
    lab.script("touch('ran')")
    job = lab.run("check --json --nproc 2 job.py")
    assert json.loads(job.out) == job.report
    assert (job.report["schema"], job.report["outcome"], job.report["exit_code"]) == (1, "ok", 0)
    assert (job.report["checks"]["symmetry"], job.report["checks"]["reachability"]) == ("pass", "unchecked")
    assert not (lab.folder / "ran").exists()


def test_skipped_checks_never_show_as_passed(lab):
    assert set(lab.run("--no-preflight --no-python true").report["checks"].values()) == {"skipped"}


def test_a_local_launch_imports_neither_the_driver_nor_another_command(lab):
    job = lab.run("--no-python true", command=(sys.executable, "-X", "importtime", "-m", "rankrun"))
    imported = {line.rpartition("|")[2].strip() for line in job.err.splitlines()}
    assert "rankrun.launch" in imported
    assert not imported & {"rankrun.driver.driver", "rankrun.cli.help", "rankrun.runs.page", "rankrun.logs"}


def test_the_launcher_imports_no_framework(lab):
    lab.script("if False: import torch.distributed")
    job = lab.run("job.py", command=(sys.executable, "-X", "importtime", "-m", "rankrun"))
    imported = {line.rpartition("|")[2].strip() for line in job.err.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "jax", "numpy"}
