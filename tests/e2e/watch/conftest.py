import re
import textwrap

import pytest


@pytest.fixture
def gloo(lab):
    """Writes job.py, which starts by initialising a gloo process group."""
    start = "import torch, torch.distributed as dist{}\ndist.init_process_group('gloo')\n"
    # These make torch import its compiler in every rank, unless the script imports it at the top.
    compiler = re.compile(r"torch\.compile|torch\.optim|DistributedDataParallel")

    def write(text):
        more_imports = ", torch._dynamo" if compiler.search(text) else ""
        return lab.script(start.format(more_imports) + textwrap.dedent(text))

    return write
