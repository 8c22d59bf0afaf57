"""ranks=2 odd=0: rank 0 calls new_group, and the other member does not."""

import torch.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == 0:  # cause
    loggers = dist.new_group([0, 1])  # cause
dist.barrier()
dist.destroy_process_group()
