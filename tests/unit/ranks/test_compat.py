"""When torch's Flight Recorder is on, and which releases are tested. tests/gpusim reads a real one."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from rankrun.inrank.compat import TESTED, untested
from rankrun.inrank.compat.torch import flight_recorder

SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE"


@pytest.fixture(autouse=True)
def clean_environment():
    yield
    os.unsetenv(SIZE)


def as_torch_reads_it():
    return subprocess.run(["printenv", SIZE], capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize(
    ("version", "size"), [("2.4.1", ""), ("2.5.0", "2000"), ("2.7.1+cu126", "2000"), ("2.8.0", "")]
)
def test_it_is_turned_on_where_it_is_off_only_by_default(version, size):
    flight_recorder.turn_on(version)
    assert as_torch_reads_it() == size
    assert SIZE not in os.environ


def test_the_users_choice_stands_and_is_named(monkeypatch):
    monkeypatch.setenv(SIZE, "0")
    flight_recorder.turn_on("2.6.0")
    assert as_torch_reads_it() == "0"
    assert flight_recorder.why_off("nccl", "2.6.0") == f"{SIZE}=0 turns it off"


def test_why_it_is_off(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "0")
    assert flight_recorder.why_off("nccl", "2.14.1") == ""
    assert "torch 2.4.1" in flight_recorder.why_off("nccl", "2.4.1")
    assert "xccl" in flight_recorder.why_off("xccl", "2.14.1")


def test_a_release_outside_the_table_is_named():
    assert untested("torch", "2.14.1+cu130") == untested("jax", "0.5.1") == ""
    assert untested("torch", "2.3.1").startswith("torch 2.3.1 is outside")
    assert untested("torch", "3.0.0a0+git1234").endswith("(2.4 to 2.14)")


def test_the_manual_has_the_table_of_tested_releases():
    page = (Path(__file__).parents[3] / "docs/versions.md").read_text()
    rows = re.findall(r"^\| ([\w-]+) \| ([0-9]+)\.([0-9]+)(?: to ([0-9]+)\.([0-9]+))? \|", page, re.MULTILINE)
    spans = {name.lower(): ((int(a), int(b)), (int(c or a), int(d or b))) for name, a, b, c, d in rows}
    assert spans == TESTED
