"""Prints the resident memory of rank 0 and its launcher. Shapes vary, so that no cache hides growth."""

import json

import psutil
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = psutil.Process()
launcher = rank.parent().parent()  # the reaper is between them
values, readings = torch.zeros(5000), []
for count in range(1, 1_000_001):
    dist.broadcast(values[: 1 + count % 5000], src=0)
    if count % 200_000 == 0 or count == 100_000:
        readings.append((count, rank.memory_info().rss, launcher.memory_info().rss))
if dist.get_rank() == 0:
    print(json.dumps(readings))
dist.destroy_process_group()
