import time

import timing
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
network = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(8)))
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)


def make_step(rows):
    batch = torch.randn(rows, 128)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


timing.run(make_step, first_size=2000, steps=300)
dist.barrier()
time.sleep(0.1)  # torch may abort if Python ends while gloo's threads are busy
