"""ranks=4: two pairs form worlds of their own on the launcher's store, and one member joins late."""

import os
import time

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
time.sleep(4 * (rank == 3))
dist.init_process_group(
    "gloo", store=dist.PrefixStore(f"pair{rank // 2}", store), rank=rank % 2, world_size=2
)
dist.all_reduce(total := torch.ones(1 + rank // 2))
assert total[0] == 2
