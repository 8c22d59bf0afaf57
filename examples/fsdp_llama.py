"""Trains a Hugging Face model with FSDP2 on random tokens.

rankrun rehearse --world-size 64 --device h100 examples/fsdp_llama.py --model examples/llama3_8b.json
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--length", type=int, default=8192)
parser.add_argument("--steps", type=int, default=10_000)
options = parser.parse_args()

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
config = AutoConfig.from_pretrained(options.model, use_cache=False)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
model.gradient_checkpointing_enable()
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for module in (*model.model.layers, model):
    fully_shard(module, mp_policy=policy)
model.to_empty(device="cuda")
model.init_weights()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

for step in range(options.steps):
    tokens = torch.randint(config.vocab_size, (options.batch, options.length), device="cuda")
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

# The id stays the same when the job is restarted or requeued.
directory = os.path.join("checkpoints", os.environ.get("RANKRUN_JOB_ID", "local"))
checkpoint.save({"model": model.state_dict()}, checkpoint_id=directory)
dist.destroy_process_group()
