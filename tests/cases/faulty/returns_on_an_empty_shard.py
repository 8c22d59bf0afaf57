"""ranks=3 odd=2: a rank with nothing to evaluate returns ahead of the reduction, and exits."""

import torch
import torch.distributed as dist


def evaluate(shard):
    if len(shard) == 0:  # cause
        return None
    total = shard.sum()
    dist.all_reduce(total)  # cause
    return total


dist.init_process_group("gloo")
dist.barrier()
print(evaluate(torch.ones(2)[dist.get_rank() :: 3]))
dist.destroy_process_group()
