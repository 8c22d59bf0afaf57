"""ranks=3: barriers on different lines pair up, and a subgroup is used by its members alone."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
if rank != 0:
    dist.barrier()
print("preparing data")
if rank == 0:
    dist.barrier()
pair = dist.new_group([0, 1])
if rank < 2:
    dist.all_reduce(torch.ones(1), group=pair)
dist.barrier()
dist.destroy_process_group()
