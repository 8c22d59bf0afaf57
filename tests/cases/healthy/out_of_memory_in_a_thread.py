"""ranks=2: torch's OOM error is created in a thread that has no Python frame."""

import _thread
import collections
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
made = collections.deque()
_thread.start_new_thread(made.extend, (map(torch.cuda.OutOfMemoryError, ["too large"]),))
time.sleep(0.5)
assert [str(error) for error in made] == ["too large"]
dist.barrier()
