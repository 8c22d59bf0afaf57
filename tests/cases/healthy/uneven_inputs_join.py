"""ranks=3: with DDP's join, ranks that have run out of batches shadow the others' collectives."""

import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

dist.init_process_group("gloo")
rank = dist.get_rank()
network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
with Join([model, optimizer]):
    for step in range(2 + 2 * rank):
        model(torch.randn(3 + rank, 4)).sum().backward()
        optimizer.step()
        time.sleep(2.5 * (step == 5))
dist.destroy_process_group()
