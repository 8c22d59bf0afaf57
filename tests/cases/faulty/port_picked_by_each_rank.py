"""ranks=2 odd=0,1: every rank picks its own free port as MASTER_PORT, so the rendezvous never completes."""

import os
import socket

import torch.distributed as dist

with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    os.environ["MASTER_PORT"] = str(probe.getsockname()[1])  # cause
print("joining", flush=True)
dist.init_process_group("gloo")
print("done")
dist.destroy_process_group()
