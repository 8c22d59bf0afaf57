"""ranks=3 odd=2: the last shard is shorter, and is gathered without padding."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
with accelerator.split_between_processes(torch.arange(11.0)) as shard:
    print(accelerator.gather(shard * 2))  # cause
