"""`rankrun.memory.estimate`."""

import pytest

import rankrun
from harness import ROOT

LLAMA = ROOT / "tests/unit/preflight/memory/data/llama3_70b.json"


def test_the_python_api():
    answer = rankrun.memory.estimate(LLAMA, "h100", preset="torchtitan", world_size=8, seq_len=8192)
    assert (answer.verdict, answer.parameters) == ("will-not-fit", 70_553_706_496)
    assert answer.phases["backward"].expected == sum(answer.phases["backward"].terms.values())
    advised = {"world_size": 8, "seq_len": 8192, **answer.suggestions[0].options}
    assert rankrun.memory.estimate(LLAMA, "h100", preset="torchtitan", **advised).verdict == "fits"
    assert "no batch size helps" in str(answer)
    for wrong in ({"tp": "8"}, {"preset": "titan"}, {"lora_targets": "qv"}, {"replicas": 2}):
        with pytest.raises(ValueError, match=r"must be|no setting"):
            rankrun.memory.estimate(LLAMA, "h100", **wrong)
