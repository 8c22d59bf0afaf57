"""ranks=3 odd=1: one rank goes through its groups in another order."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
data, model = dist.new_group(), dist.new_group()
if dist.get_rank() == 1:  # cause
    dist.all_reduce(torch.ones(1), group=model)  # cause
    dist.all_reduce(torch.ones(1), group=data)
else:
    dist.all_reduce(torch.ones(1), group=data)
    dist.all_reduce(torch.ones(1), group=model)
dist.destroy_process_group()
