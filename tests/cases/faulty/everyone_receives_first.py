"""ranks=3 odd=0,1,2: in a ring, each rank receives before it sends."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, token = dist.get_rank(), torch.ones(1)
dist.recv(token, (rank - 1) % 3)  # cause
dist.send(token, (rank + 1) % 3)
dist.destroy_process_group()
