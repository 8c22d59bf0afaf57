"""ranks=4 odd=0,2 code=rendezvous-mismatch: a rank loses a peer while others wait in process groups that share a name."""

import time

import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
if rank in (0, 2):
    dist.new_group([rank, rank + 1])  # cause
time.sleep(5 if rank == 1 else 1000)
# This is gloo's message when a race has let two ranks of such groups connect.
raise RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:7603")
