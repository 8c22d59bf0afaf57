"""ranks=2 odd=0: the main process alone gathers a metric, while the others train on."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 1))
for step in range(4):
    loss = model(torch.ones(2, 4)).sum()
    accelerator.backward(loss)
    if accelerator.is_main_process and step == 2:  # cause
        print(accelerator.gather_for_metrics(loss.detach()).mean())  # cause
accelerator.end_training()
