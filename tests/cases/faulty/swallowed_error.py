"""ranks=3 odd=1: one rank catches an error and skips a backward pass."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(6):
    try:
        if (dist.get_rank(), step) == (1, 3):
            raise MemoryError("batch too large")  # cause
        model(torch.ones(2, 4)).sum().backward()  # cause
    except MemoryError:  # cause
        continue  # cause
dist.barrier()  # cause
dist.destroy_process_group()
