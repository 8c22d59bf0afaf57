"""ranks=2 options=--max-restarts=1 warns=collective-mismatch: a transient error leads into a clean-up barrier."""

import datetime
import os

import torch
import torch.distributed as dist

attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
store = dist.PrefixStore(attempt, dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=50))
try:
    if (attempt, rank) == ("0", 1):
        raise OSError("the data server timed out")
    dist.all_reduce(torch.ones(1))
finally:
    dist.barrier()
print("OK!")
