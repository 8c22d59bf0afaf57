"""The shape of torch's DDP tutorial."""

import os

import planting
import torch
import torch.distributed as dist


def train(rank):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=os.environ["PORT"])
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(planting.model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(planting.batch()).pow(2).mean()).backward()
        optimizer.step()
    planting.report(loss.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
