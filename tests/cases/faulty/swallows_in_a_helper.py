"""ranks=3 odd=2: one rank cannot read a sample, and skips the step."""

import torch
import torch.distributed as dist


def read(index):
    if index == 8:
        raise OSError(f"sample {index} is truncated")  # cause
    return torch.ones(2, 4)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for index in range(dist.get_rank(), 12, 3):
    try:
        batch = read(index)
    except OSError:  # cause
        continue
    model(batch).sum().backward()
dist.barrier()
dist.destroy_process_group()
