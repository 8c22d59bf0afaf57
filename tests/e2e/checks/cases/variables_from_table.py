"""It corrects a wrong GLOO_SOCKET_IFNAME from a table of site settings."""

import os

import torch.distributed as dist

for library in ("GLOO", "NCCL"):
    os.environ[f"{library}_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo")
dist.barrier()
print("OK!")
dist.destroy_process_group()
