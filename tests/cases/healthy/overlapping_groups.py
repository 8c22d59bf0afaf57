"""ranks=3: waits form a chain through overlapping groups, and calls that cross are asynchronous or threaded."""

import threading
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
left, right, one, other = (dist.new_group(ranks) for ranks in ([0, 1], [1, 2], None, None))
time.sleep(2.5 * (rank == 2))
if rank > 0:
    dist.all_reduce(torch.ones(2), group=right)
if rank < 2:
    dist.all_reduce(torch.ones(3), group=left)

crossed = (one, other) if rank else (other, one)
for work in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in crossed]:
    work.wait()

later = threading.Timer(2.5, dist.barrier, [crossed[1]])
later.start()
dist.barrier(crossed[0])
later.join()
dist.destroy_process_group()
