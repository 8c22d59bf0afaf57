"""ranks=3: one all_reduce, whose result is checked."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
total = torch.tensor([dist.get_rank() + 1.0], device="cuda")
dist.all_reduce(total)
assert total.item() == sum(range(dist.get_world_size() + 1))
print("sum", total.item())
dist.destroy_process_group()
