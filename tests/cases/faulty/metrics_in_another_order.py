"""ranks=3 odd=2: metrics are reduced in the order in which each rank first saw them."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
met = ["tokens", "loss"] if dist.get_rank() == 2 else ["loss", "tokens"]
metrics = {name: torch.ones(1, dtype=torch.int32 if name == "tokens" else torch.float32) for name in met}
for work in [dist.all_reduce(value, async_op=True) for value in metrics.values()]:  # cause
    work.wait()
dist.destroy_process_group()
