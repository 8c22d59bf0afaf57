"""Prints the shares of a CPU core that the launcher and a rank's hook thread use, beside 20 ms steps."""

import json
import threading
import time

import psutil
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = psutil.Process()
launcher = rank.parent().parent()  # the reaper is between them
hook = min(thread.id for thread in rank.threads() if thread.id != threading.get_native_id())


def used():
    paths = (f"/proc/{launcher.pid}/schedstat", f"/proc/self/task/{hook}/schedstat")
    return [int(open(path).read().split()[0]) / 1e9 for path in paths]


for step in range(800):
    if step == 100:
        began, before = time.monotonic(), used()
    time.sleep(0.02)
    dist.all_reduce(torch.ones(1))
if dist.get_rank() == 0:
    print(
        json.dumps(
            [(now - then) / (time.monotonic() - began) for now, then in zip(used(), before, strict=True)]
        )
    )
dist.destroy_process_group()
