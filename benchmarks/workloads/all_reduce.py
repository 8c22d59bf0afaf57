import time

import timing
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
value = torch.zeros(1)
timing.run(lambda _: lambda: dist.all_reduce(value), first_size=1, steps=3000)
dist.barrier()
time.sleep(0.1)  # torch may abort if Python ends while gloo's threads are busy
