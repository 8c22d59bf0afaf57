import textwrap

import pytest


@pytest.fixture
def gloo(lab):
    """Writes job.py, in which the ranks have formed a world."""
    start = "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
    return lambda text: lab.script(start + textwrap.dedent(text))
