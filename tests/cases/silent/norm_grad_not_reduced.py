"""ranks=2: under sequence parallelism each rank's copy of a LayerNorm sees only its own tokens and nothing sums the gradients, so the copies drift and the job exits 0. Reported at https://github.com/NVIDIA/TransformerEngine/issues/441."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Sequential(
    torch.nn.LayerNorm(4), torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4)
)
plan = {"1": ColwiseParallel(input_layouts=Shard(1)), "3": RowwiseParallel(output_layouts=Shard(1))}  # cause
parallelize_module(net, init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), plan)
sgd = torch.optim.SGD(net.parameters(), lr=0.1, foreach=False)
for _ in range(40):
    tokens = torch.randn(4, 6, 4).chunk(2, dim=1)[dist.get_rank()].contiguous()
    sgd.zero_grad()
    (net(tokens) - tokens).square().mean().backward()
    sgd.step()
print("rank", dist.get_rank(), "norm weight sum", round(net[0].weight.sum().item(), 4), "(must be equal)")
dist.destroy_process_group()
