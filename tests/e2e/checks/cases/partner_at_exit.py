"""The other ranks wait for rank 0's last work in an exit handler."""

import atexit

import torch.distributed as dist


def wait_for_the_upload():
    if dist.get_rank() != 0:
        dist.barrier()
    dist.destroy_process_group()


dist.init_process_group("gloo")
atexit.register(wait_for_the_upload)
print("OK!")
if dist.get_rank() == 0:
    dist.barrier()
