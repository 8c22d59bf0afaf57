"""ranks=1 by-hand: the rank forms a process group with a process of another job, which is started with `late`."""

import os
import sys
import time

import torch.distributed as dist

late = "late" in sys.argv
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1], WORLD_SIZE="2", RANK=str(int(late)))
os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
print("joining", file=sys.stderr, flush=True)
time.sleep(3 * late)
dist.init_process_group("gloo")
dist.barrier()
print("OK!")
