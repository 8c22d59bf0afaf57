"""ranks=2: the dataset draws at random instead of using its index and all ranks share a seed, so the sampler splits nothing and the job exits 0. Reported at https://github.com/pixeli99/SVD_Xtend/issues/75."""

import random

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


class Clips(torch.utils.data.Dataset):
    clips = torch.linspace(0, 1, 4000).view(-1, 4)

    def __len__(self):
        return 320

    def __getitem__(self, index):
        return random.choice(self.clips)  # cause


dist.init_process_group("gloo")
random.seed(123)  # cause
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
sgd = torch.optim.SGD(net.parameters(), lr=0.05)
clips, total = Clips(), 0.0
for batch in DataLoader(clips, batch_size=4, sampler=DistributedSampler(clips)):
    sgd.zero_grad()
    (net(batch) - batch).square().mean().backward()
    sgd.step()
    total += batch.sum().item()
print("rank", dist.get_rank(), "sum of all inputs", round(total, 4), "(must differ)")
dist.destroy_process_group()
