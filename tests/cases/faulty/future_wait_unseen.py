"""ranks=2 odd=1 code=hang-timeout: rank 0 waits in a future for an all_reduce that rank 1 never calls."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for _ in [0] * (2 - dist.get_rank()):
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()  # cause
time.sleep(1e6)
