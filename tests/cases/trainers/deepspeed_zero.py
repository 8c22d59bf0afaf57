"""The shape of DeepSpeed's tutorial. Under accelerate, the ZeRO stage is the one in its config."""

import argparse
import os

import deepspeed
import planting
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, default=os.environ["LOCAL_RANK"])
arguments = parser.parse_args()
deepspeed.init_distributed("gloo")
assert arguments.local_rank == torch.distributed.get_rank()
model = planting.model()
zero = {"stage": int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2)), "reduce_bucket_size": 1000}
config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {**zero, "allgather_bucket_size": 1000}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
for _ in range(3):
    engine.backward(loss := engine(planting.batch()).pow(2).mean())
    engine.step()
planting.report([loss.item(), engine.zero_optimization_stage()])
