"""Rank 0 times a step with its collective patched out."""

from unittest import mock

import torch
import torch.distributed as dist


def step():
    dist.all_reduce(torch.ones(1))


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    with mock.patch("torch.distributed.all_reduce"):
        step()
step()
print("OK!")
dist.destroy_process_group()
