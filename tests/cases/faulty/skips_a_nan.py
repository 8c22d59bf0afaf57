"""ranks=2 odd=1: a loss is NaN on one rank, which skips its backward pass."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(5):
    batch = torch.full((2, 4), torch.nan if (dist.get_rank(), step) == (1, 2) else 1.0)
    loss = model(batch).sum()
    if not loss.isfinite():  # cause
        continue
    loss.backward()
    dist.all_reduce(loss.detach())
dist.destroy_process_group()
