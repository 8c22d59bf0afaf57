"""ranks=3 odd=2 exits=1 code=rank-raised: the failing rank closes its connections first, so a healthy rank dies before it."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
try:
    if dist.get_rank() == 2:
        raise ValueError("shard 17 is empty")  # cause
    dist.all_reduce(torch.ones(1))
finally:
    slow = dist.get_rank() == 2
    dist.destroy_process_group()
    time.sleep(2 if slow else 0)
