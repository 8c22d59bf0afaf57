"""ranks=2 odd=1: a DataLoader worker opens a file that never answers, as on a dead mount."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset


class Shards(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        if os.environ["RANK"] == "1" and index == 5:
            os.mkfifo("shard")
            open("shard").close()  # cause
        return torch.randn(8)


device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
for batch in DataLoader(Shards(), num_workers=1):
    total = batch.to(device).sum()
    dist.all_reduce(total)
    total.item()
