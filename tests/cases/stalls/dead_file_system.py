"""ranks=2 odd=0,1: all ranks block as they save, so that none of them waits in a collective."""

import os

import torch
import torch.distributed as dist

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
weights, path = torch.ones(4, device=device), f"checkpoint{dist.get_rank()}"
for _ in range(5):
    dist.all_reduce(weights)
os.mkfifo(path)
with open(path, "wb") as file:  # cause
    torch.save(weights, file)
