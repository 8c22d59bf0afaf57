"""In the third step, the last rank calls a barrier where the others call an all-reduce."""

import os
import sys

import torch
import torch.distributed as dist

backend = sys.argv[1]
device = torch.device("cpu")
if backend == "nccl":
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group(backend)
rank, world_size = dist.get_rank(), dist.get_world_size()

# The tensor is large because NCCL's barrier is an all-reduce of one number, which would match a small one.
gradients = torch.zeros(1 << 18, device=device)
for step in range(5):
    if step == 2 and rank == world_size - 1:
        dist.barrier()  # planted
    dist.all_reduce(gradients)
    gradients[0].item()
dist.destroy_process_group()
