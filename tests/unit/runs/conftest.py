import contextlib

import pytest

from harness.runs import Runs


@pytest.fixture
def runs(scratch, monkeypatch):
    monkeypatch.chdir(scratch.folder)
    with contextlib.closing(Runs({"RANKRUN_STATE_DIR": str(scratch.folder / ".state")})) as runs:
        yield runs
