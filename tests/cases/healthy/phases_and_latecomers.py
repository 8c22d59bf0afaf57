"""ranks=3: worlds of several sizes form in turn, one through children, and each has a straggler."""

import os
import subprocess
import sys
import time

import torch.distributed as dist

rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()

pair = f"file://{os.path.abspath('pair')}"
if rank == 0:
    dist.init_process_group("gloo", init_method=pair, world_size=2, rank=0)
    dist.barrier()  # after an all_reduce, older releases of gloo can deadlock on the GIL as they are destroyed
    dist.destroy_process_group()
elif rank == 2:
    time.sleep(2)
    join = f"d.init_process_group('gloo', init_method={pair!r}, world_size=2, rank=1)"
    phase = f"import torch.distributed as d; {join}; d.barrier(); d.destroy_process_group()"
    subprocess.run([sys.executable, "-c", phase], check=True)

time.sleep(2.5 * (rank == 2))
dist.init_process_group("gloo", init_method=f"file://{os.path.abspath('all')}", world_size=3, rank=rank)
dist.barrier()
dist.destroy_process_group()
