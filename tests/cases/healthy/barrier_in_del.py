"""ranks=2: a writer's __del__ flushes and then calls a barrier, as the interpreter exits."""

import time

import torch.distributed as dist


class Writer:
    def __init__(self):
        self.rank, self.barrier, self.sleep = dist.get_rank(), dist.barrier, time.sleep

    def __del__(self):
        self.sleep(4 * self.rank)
        self.barrier()
        print("OK!")


dist.init_process_group("gloo")
writer = Writer()
if writer.rank == 0:
    del writer
