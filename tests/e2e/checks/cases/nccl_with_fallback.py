"""It tries NCCL, and lets torch choose where that fails."""

import torch.distributed as dist

try:
    dist.init_process_group("nccl")
except (RuntimeError, ValueError):
    dist.init_process_group()
dist.barrier()
print("OK!")
dist.destroy_process_group()
