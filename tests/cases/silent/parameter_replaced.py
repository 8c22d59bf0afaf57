"""ranks=2: a weight is replaced after DDP has hooked the old one, so its gradient stays local and the job exits 0. Reported at https://github.com/pytorch/pytorch/issues/12603."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv1d(2, 2, 3, bias=False))
net.module.weight = torch.nn.Parameter(torch.full((2, 2, 3), 0.1))  # cause
sgd = torch.optim.SGD(net.parameters(), lr=0.05)
for _ in range(60):
    sgd.zero_grad()
    (net(torch.randn(8, 2, 5)) - torch.randn(8, 2, 3)).square().mean().backward()
    sgd.step()
print("rank", dist.get_rank(), "weight sum", round(net.module.weight.sum().item(), 4), "(must be equal)")
dist.destroy_process_group()
