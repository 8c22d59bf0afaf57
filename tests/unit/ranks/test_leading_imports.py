"""Which of a script's imports the forkserver preloads."""

import os

import pytest

from rankrun.core.plan import Command
from rankrun.ranks.forkserver import leading_imports


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('"""Trains."""\nimport os, torch.nn as nn\nimport json', "os torch.nn"),
        (
            "from __future__ import annotations\nfrom torch import Tensor, nn",
            "__future__,annotations torch,Tensor,nn",
        ),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '4'\nimport torch", ""),
        ("import torch\nimport torch_xla\nimport torch.nn", "torch"),
        ("import comet_ml\nimport torch", ""),
        ("from torch import hub\nimport torch.nn", "torch"),
        ("try:\n import torch\nexcept ImportError: pass", ""),
        ("from rankrun import flags\nimport jax.numpy", "jax.numpy"),
        ("import model\nimport jax", "torch"),
        ("import settings\nimport torch", ""),
        ("import queue\nimport torch", ""),
        ("import torch\nthis is no Python", ""),
    ],
)
def test_only_the_leading_imports_are_preloaded(scratch, source, expected):
    scratch.write("model.py", "import torch\nclass Net: pass")
    scratch.write("settings.py", "import os\nos.environ['A'] = 'b'")
    scratch.write("queue.py", "print('my own')")
    command = Command("script", str(scratch.write("job.py", source)), (), "python")
    assert " ".join(map(",".join, leading_imports(command, os.fspath(scratch.folder)).statements)) == expected
