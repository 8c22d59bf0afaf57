"""Each of two nodes is told its own part."""

import sys

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
print("OK!", sys.argv[2])
dist.destroy_process_group()
