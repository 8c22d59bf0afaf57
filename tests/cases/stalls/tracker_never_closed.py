"""ranks=2 odd=0: training ends, but rank 0's uploader thread is never told to stop."""

import queue
import threading

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
pending = queue.Queue()
if dist.get_rank() == 0:
    threading.Thread(target=lambda: list(iter(pending.get, None)), name="uploader").start()  # cause
for step in range(5):
    dist.all_reduce(torch.ones(1))
    pending.put(step)
dist.destroy_process_group()
