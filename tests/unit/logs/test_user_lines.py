"""Which lines of a traceback are the user's."""

import pytest

from rankrun.core.tracebacks import select_user_locations
from rankrun_preflight.findings import Location

LIBRARY = "/usr/lib/python3.11/json/decoder.py"
INSTALLED_TORCH = "/env/lib/python3.11/site-packages/torch/distributed/utils.py"


@pytest.mark.parametrize(
    "files",
    [
        ("/project/train.py", "/src/pytorch/torch/distributed/utils.py", LIBRARY),
        ("/project/examples/torch/distributed/train.py", INSTALLED_TORCH, LIBRARY),
    ],
    ids=["torch from a checkout", "a script in a directory named like torch's"],
)
def test_only_the_script_is_the_users(files):
    locations = [Location(file, 1) for file in files]
    assert select_user_locations(locations) == (locations[0],)
