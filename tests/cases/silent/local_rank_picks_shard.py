"""ranks=4 nodes=2: a batch sampler takes LOCAL_RANK for the rank, so both nodes read the same shards, half the data is lost and the job exits 0. Reported at https://github.com/vllm-project/speculators/pull/427."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
samples = torch.arange(320.0).unsqueeze(1) / 320
rank = int(os.environ["LOCAL_RANK"])  # cause
batches = torch.randperm(320, generator=torch.Generator().manual_seed(0)).view(-1, 4).tolist()
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
sgd = torch.optim.SGD(net.parameters(), lr=0.05)
seen = []
for batch in DataLoader(samples, batch_sampler=batches[rank :: dist.get_world_size()]):
    sgd.zero_grad()
    (net(batch) - batch).square().mean().backward()
    sgd.step()
    seen += batch.flatten().tolist()
everyone = [None] * dist.get_world_size()
dist.all_gather_object(everyone, seen)
print("samples never read:", 320 - len(set().union(*everyone)), "(must be 0)")
dist.destroy_process_group()
