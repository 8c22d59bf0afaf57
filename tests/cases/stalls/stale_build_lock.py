"""ranks=2 odd=1: a job that was killed left the lock file of an extension's build behind."""

import pathlib

import torch
import torch.distributed as dist
from torch.utils.file_baton import FileBaton

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    pathlib.Path("left behind").touch()
    FileBaton("left behind").wait()  # cause
dist.barrier()
