"""ranks=2 odd=0: a distributed checkpoint is saved as a plain one would be."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

dist.init_process_group("gloo")
if dist.get_rank() == 0:  # cause
    dcp.save({"weights": torch.ones(4)}, checkpoint_id="checkpoint")  # cause
dist.barrier()
dist.destroy_process_group()
