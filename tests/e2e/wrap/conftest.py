import json
import sys

import pytest


@pytest.fixture(autouse=True)
def commands(lab):
    """The tests type `python` and `torchrun`, as a user would."""
    lab.environ["PATH"] = f"{sys.prefix}/bin:{lab.environ['PATH']}"


@pytest.fixture
def runs(lab):
    """A function that returns the outcomes that `rankrun runs` lists, the oldest first."""
    return lambda: [run["outcome"] for run in reversed(json.loads(lab.run("runs --json").out)["runs"])]
