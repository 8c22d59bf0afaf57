"""ranks=2 odd=0: the Trainer's evaluation gathers, and only the main process runs it."""

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


rows = [{"x": torch.ones(4), "labels": torch.ones(1)}] * 16
arguments = TrainingArguments("out", max_steps=2, use_cpu=True, ddp_backend="gloo", disable_tqdm=True)
trainer = Trainer(Model(4, 1), arguments, train_dataset=rows, eval_dataset=rows)
trainer.train()
if trainer.is_world_process_zero():  # cause
    print(trainer.evaluate())  # cause
