"""Full-training runs that others have published. `pytest -s` prints each beside our figures."""

import json
from pathlib import Path

import pytest

from rankrun_preflight.memory import Training, assess, device_named

RUNS = json.loads((Path(__file__).parent / "data/published_runs.json").read_text())
GIB = 1 << 30


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run["id"])
def test_verdict_agrees_with_the_outcome(run, model_from):
    budget = assess(model_from(run["config"]), Training(**run["training"]), device_named(run["device"]))
    status = budget.check().status
    least, expected = (budget.to_json()[figure]["bytes"]["peak"] / GIB for figure in ("at_least", "expected"))
    print(
        run["id"], run["outcome"], status, f"{least:.1f} {expected:.1f}", run["measured_gib"], run["measures"]
    )

    assert status in {"fits": ("pass", "warn"), "oom": ("warn", "fail")}[run["outcome"]]
    if run["measured_gib"]:
        assert least <= run["measured_gib"]
