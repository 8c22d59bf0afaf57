"""Shared by the jobs here. Each prints a result, and the rank named by ODD then makes one call too many."""

import json
import os

import torch
import torch.distributed as dist


def report(result, device="cpu"):
    print(f"RESULT {json.dumps([dist.get_rank(), dist.get_world_size(), result])}\n", end="", flush=True)
    dist.barrier()
    if str(dist.get_rank()) == os.environ.get("ODD"):
        dist.broadcast(torch.ones(7, device=device), 0)  # cause
    dist.barrier()


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))


def batch():
    return torch.full((2, 8), 1.0 + dist.get_rank())
