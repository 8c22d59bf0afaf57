"""Prints the versions of torch and its libraries, and how many GPUs it sees. It creates no CUDA context."""

import json

import torch
import torch.distributed as dist

versions = {"torch": torch.__version__, "CUDA": torch.version.cuda, "ROCm": torch.version.hip}
has_nccl = dist.is_available() and dist.is_nccl_available()
if has_nccl:
    versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
gpus = torch.cuda.device_count() if has_nccl and torch.cuda.is_available() else 0
print(json.dumps({"versions": versions, "supports_gpus": has_nccl, "gpus": gpus}))
