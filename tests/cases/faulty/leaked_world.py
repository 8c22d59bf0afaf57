"""ranks=1 odd=0 code=world-unfilled: an 8-way phase leaves its world size behind; the next phase waits for 8 ranks."""

import os
import subprocess
import sys


def export_large_model():
    os.environ["WORLD_SIZE"] = "8"  # cause


def export_small_model():
    phase = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
    subprocess.run([sys.executable, "-c", phase], check=True)  # cause


export_large_model()
export_small_model()  # cause
