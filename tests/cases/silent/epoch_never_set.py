"""ranks=2: the sampler is never told the epoch, so each rank replays one shard in one order and the job exits 0. Reported at https://github.com/cszn/KAIR/pull/106."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
samples = torch.arange(64.0).unsqueeze(1) / 64
loader = DataLoader(samples, batch_size=4, sampler=DistributedSampler(samples, shuffle=True))
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
sgd = torch.optim.SGD(net.parameters(), lr=0.05)
orders = set()
for _ in range(5):  # cause
    seen = []
    for batch in loader:
        sgd.zero_grad()
        (net(batch) - batch).square().mean().backward()
        sgd.step()
        seen += batch.flatten().tolist()
    orders.add(tuple(seen))
print("rank", dist.get_rank(), "distinct orders:", len(orders), "(must be 5)")
dist.destroy_process_group()
