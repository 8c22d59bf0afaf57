import re
import textwrap

import pytest


@pytest.fixture
def gloo(lab):
    """Writes job.py, in which the ranks have formed a world."""
    start = "import torch, torch.distributed as dist{}\ndist.init_process_group('gloo')\n"
    # torch imports its compiler for these, in each rank, unless the script has begun with it.
    compiler = re.compile(r"torch\.compile|torch\.optim|DistributedDataParallel")
    return lambda text: lab.script(
        start.format(", torch._dynamo" * bool(compiler.search(text))) + textwrap.dedent(text)
    )
