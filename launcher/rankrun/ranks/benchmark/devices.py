"""Describes a rank's devices in the same way for every framework."""

import os
import platform
import re
from pathlib import Path

from rankrun_preflight.benchmark import Device
from rankrun_preflight.hardware import CUDA_MASK, HIP_MASK, ROCR_MASK, text_of


def describe_cpu(rank: int, remark: str = "") -> Device:
    found = re.search(r"^model name\s*: (.+)", text_of(Path("/proc/cpuinfo")), re.MULTILINE)
    model = " ".join(found[1].split()) if found else platform.machine()
    return Device(rank, "CPU", model + remark)


def describe_gpu(rank: int, index: int, model: str, free_bytes: int | None, uuid: str = "") -> Device:
    """`index` counts the visible GPUs. The name has the GPU's number on the host, if a mask gives that."""
    masks = [mask for name in (HIP_MASK, CUDA_MASK, ROCR_MASK) if (mask := os.environ.get(name))]
    entry = "".join(masks[0].split(",")[index : index + 1]).strip() if masks else ""
    name = f"GPU {entry if entry.isdecimal() else index}"
    return Device(rank, name, model, f"{entry or index} {uuid}", free_bytes, uuid)
