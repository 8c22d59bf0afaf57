"""ranks=2: a stream is split by rank but not by loader worker, so each sample is trained on once per worker and the job exits 0. Reported at https://github.com/huggingface/datasets/issues/3423."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __init__(self, rank, world):
        self.rank, self.world = rank, world

    def __iter__(self):
        return (torch.tensor([n / 128]) for n in range(self.rank, 128, self.world))  # cause


if __name__ == "__main__":
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    sgd = torch.optim.SGD(net.parameters(), lr=0.05)
    seen = []
    for batch in DataLoader(Stream(dist.get_rank(), dist.get_world_size()), batch_size=4, num_workers=2):
        sgd.zero_grad()
        (net(batch) - batch).square().mean().backward()
        sgd.step()
        seen += batch.flatten().tolist()
    print("rank", dist.get_rank(), "repeats in one epoch:", len(seen) - len(set(seen)), "(must be 0)")
    dist.destroy_process_group()
