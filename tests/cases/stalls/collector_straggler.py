"""ranks=3 odd=2 by-hand: one rank spends most of each step in the garbage collector, until a file appears."""

import gc
import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
gc.freeze()
index = [[n] for n in range(1_500_000 if dist.get_rank() == 2 else 10)]
done = torch.zeros(1)
while not done.item():
    gc.collect()  # cause
    done.fill_(os.path.exists("done"))
    dist.all_reduce(done)
dist.destroy_process_group()
