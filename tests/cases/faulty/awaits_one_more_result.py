"""ranks=2 odd=0: a collector expects a result too many, from any rank, beside a thread that prefetches."""

import datetime
import queue
import threading

import torch
import torch.distributed as dist


def prefetch():
    while True:
        batches.put(torch.ones(1))


dist.init_process_group("gloo")
batches = queue.Queue(2)
threading.Thread(target=prefetch, daemon=True).start()
for _ in range(3 - dist.get_rank()):
    work = dist.isend(batches.get(), 0) if dist.get_rank() else dist.irecv(batches.get())  # cause
    work.wait(datetime.timedelta(minutes=30))
dist.barrier()
