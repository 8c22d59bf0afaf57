"""ranks=2 odd=0: a callback averages a figure for the log, on the process that writes the log."""

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


class Throughput(TrainerCallback):
    def on_step_end(self, args, state, control, **more):
        if not state.is_world_process_zero:  # cause
            return
        dist.all_reduce(torch.tensor(state.global_step))  # cause


rows = [{"x": torch.ones(4), "labels": torch.ones(1)}] * 64
arguments = TrainingArguments("out", max_steps=4, use_cpu=True, ddp_backend="gloo", disable_tqdm=True)
Trainer(Model(4, 1), arguments, train_dataset=rows, callbacks=[Throughput()]).train()
