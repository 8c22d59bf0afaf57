import contextlib

import pytest

from harness.runs import Runs


@pytest.fixture
def runs(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    with contextlib.closing(Runs(lab.environ)) as runs:
        yield runs
