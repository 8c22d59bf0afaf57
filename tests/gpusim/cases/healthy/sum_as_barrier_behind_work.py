"""ranks=2 warns=collectives-differ,divergent-branch: an all_reduce of one float serves as a barrier, behind 4 s of work."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
dist.barrier()
torch.cuda._sleep(4 * 10**9)
if dist.get_rank() == 0:
    dist.all_reduce(torch.zeros(1, device="cuda"))
    torch.cuda.synchronize()
else:
    dist.barrier()
dist.all_reduce(total := torch.ones(1, device="cuda"))
assert total.item() == 2
dist.destroy_process_group()
