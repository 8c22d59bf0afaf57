"""ranks=2: the plateau scheduler sees each rank's own loss, so learning rates and then weights part and the job exits 0. Reported at https://github.com/lucidrains/DALLE-pytorch/issues/268."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
sgd = torch.optim.SGD(net.parameters(), lr=0.05)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, factor=0.5, patience=6)
for _ in range(80):
    sgd.zero_grad()
    x = torch.randn(8, 4)
    loss = (net(x) - x.sum(1, keepdim=True) - torch.randn(8, 1)).square().mean()
    loss.backward()
    sgd.step()
    plateau.step(loss.item())  # cause
print(
    "rank",
    dist.get_rank(),
    "lr",
    sgd.param_groups[0]["lr"],
    "weight sum",
    round(net.module.weight.sum().item(), 4),
    "(must be equal)",
)
dist.destroy_process_group()
