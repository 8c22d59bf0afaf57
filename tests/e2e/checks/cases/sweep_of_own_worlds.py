"""Each rank is one trial of a sweep, in a world of its own."""

import os

import torch
import torch.distributed as dist

trial = int(os.environ["RANK"])
os.environ["RANK"] = "0"
os.environ["WORLD_SIZE"] = "1"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=int(os.environ["WORLD_SIZE"]))
if trial == 0:
    dist.all_reduce(torch.ones(1))
print("OK!")
dist.destroy_process_group()
