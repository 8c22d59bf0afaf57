"""What a rank concludes from the position of its main thread."""

from types import SimpleNamespace

import pytest

from harness import ROOT
from rankrun.inrank.stack_sample import MainThread


@pytest.mark.parametrize(
    ("file", "is_in_torch"),
    [
        ("/env/lib/python3.12/site-packages/torch/cuda/streams.py", True),
        (str(ROOT / "launcher/rankrun/inrank/compat/torch/recorder.py"), False),
    ],
    ids=["torch", "our wrapper"],
)
def test_a_wait_in_our_wrapper_is_not_a_wait_in_the_framework(file, is_in_torch):
    position = SimpleNamespace(code=compile("", file, "exec"))
    assert MainThread(position, None).is_in("/torch/") == is_in_torch
