"""It is started with one visible GPU, and unsets CUDA_VISIBLE_DEVICES."""

import os

import torch
import torch.distributed as dist

del os.environ["CUDA_VISIBLE_DEVICES"]
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
dist.all_reduce(total := torch.ones(1, device="cuda"))
print("OK!", total.item())
dist.destroy_process_group()
