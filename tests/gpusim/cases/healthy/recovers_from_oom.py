"""ranks=2: the batch is halved after each OOM in a forward pass."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model, rows = torch.nn.Linear(1, 1 << 20, device="cuda"), 1 << 16


def forward():
    return model(torch.ones(rows, 1, device="cuda"))


while True:
    try:
        forward()
        break
    except torch.OutOfMemoryError:
        rows //= 16
dist.barrier()
dist.destroy_process_group()
