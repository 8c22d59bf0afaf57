"""ranks=2: ranks hold the same metric names in the order that their samples brought them and gather name by name, so scores are mixed and the job exits 0. Reported at https://github.com/EvolvingLMMs-Lab/lmms-eval/pull/1089."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
sgd = torch.optim.SGD(net.parameters(), lr=0.05)
for _ in range(20):
    sgd.zero_grad()
    net(torch.randn(8, 4)).square().mean().backward()
    sgd.step()
samples = [("boxes", 10.0), ("masks", 90.0), ("masks", 90.0), ("boxes", 10.0)] * 4
scores = {}
for name, score in samples[dist.get_rank() :: dist.get_world_size()]:
    scores.setdefault(name, []).append(score)
for name in scores:  # cause
    parts = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(scores[name], parts, dst=0)
    if parts:
        print(name, torch.tensor(parts).mean().item(), "(boxes must be 10, masks 90)")
dist.destroy_process_group()
