"""Trains a DDP model of 96 tensors from a DataLoader, and prints the seconds in all and in the detectors."""

import json
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

STEPS, BATCH = int(sys.argv[1]), 16
spent = 0.0


def timed(function):
    def run(*arguments):
        global spent
        began = time.perf_counter()
        function(*arguments)
        spent += time.perf_counter() - began

    return run


dist.init_process_group("gloo")
if loaders := sys.modules.get("_rankrun.compat.torch.loaders"):
    loaders._on_batch, loaders.note_forward = timed(loaders._on_batch), timed(loaders.note_forward)
    replicas = sys.modules["_rankrun.compat.torch.replicas"]
    replicas.count_forward = timed(replicas.count_forward)
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    hooks.update({key: timed(hook) for key, hook in hooks.items()})
layers = [each for _ in range(24) for each in (torch.nn.Linear(192, 192), torch.nn.LayerNorm(192))]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
samples = torch.randn(2 * STEPS * BATCH, 192)
began = time.perf_counter()
for batch in DataLoader(samples, BATCH, sampler=DistributedSampler(samples)):
    optimizer.zero_grad()
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
if dist.get_rank() == 0:
    print(json.dumps([time.perf_counter() - began, spent]))
dist.barrier()
dist.destroy_process_group()
