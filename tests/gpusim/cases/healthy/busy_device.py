"""ranks=3 options=--hang-timeout=5: the GPUs compute for 20 s with a collective queued behind; no rank is a straggler."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
dist.barrier()
torch.cuda._sleep(20 * 10**9)
dist.all_reduce(total := torch.ones(1, device="cuda"))
assert total.item() == 3
dist.destroy_process_group()
