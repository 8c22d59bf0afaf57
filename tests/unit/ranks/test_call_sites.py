"""Which files are the user's own, also by paths from other machines and older releases."""

import json

import pytest

from rankrun.inrank.call_sites import is_user_file


@pytest.mark.parametrize(
    "path", ["train.py", "/home/a/rankrun/train.py", "/opt/lib/python_tools/data.py", "/src/torch/model.py"]
)
def test_the_users_files(path):
    assert is_user_file(path)


@pytest.mark.parametrize(
    "path",
    [
        json.__file__,
        "<frozen runpy>",
        "/opt/conda/lib/python3.9/threading.py",
        "/usr/lib64/python3.13t/runpy.py",
        "/venv/site-packages/transformers/trainer.py",
        "/usr/lib/python3/dist-packages/yaml/loader.py",
        "/src/pytorch/torch/distributed/distributed_c10d.py",
        "/tmp/torchinductor_a/xy/kernel.py",
        "numpy/random/mtrand.pyx",
        *(f"/src/rankrun/{part}/hook.py" for part in ("inrank", "_spawn", "inside", "spawning")),
    ],
)
def test_other_files(path):
    assert not is_user_file(path)
