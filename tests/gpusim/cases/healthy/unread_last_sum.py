"""ranks=2 warns=divergent-branch: rank 0 calls one more all_reduce whose result it never reads, and then writes its results on the host."""

import os
import time

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
total = torch.ones(1, device="cuda")
dist.all_reduce(total)
assert total.item() == 2
if dist.get_rank() == 0:
    dist.all_reduce(total, async_op=True)
    time.sleep(5)
os._exit(0)
