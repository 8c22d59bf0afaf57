"""Its ranks work alone unless --sync is given."""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--sync", action="store_true")
if parser.parse_args().sync:
    dist.init_process_group("nccl")
print("OK!", torch.arange(4)[int(os.environ["RANK"]) :: 2].tolist())
