"""ranks=2 warns=ranks-waiting: the ranks wait for each other, in a group whose timeout of 62 s leads into a handler."""

import datetime

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
side = dist.new_group(timeout=datetime.timedelta(seconds=62))
try:
    dist.recv(torch.zeros(1), 1 - dist.get_rank(), side)
except RuntimeError:
    pass  # no rank had anything to send
dist.barrier()
