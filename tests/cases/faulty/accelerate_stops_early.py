"""ranks=2 odd=1: a loss that was never reduced stops one rank early."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 1, bias=False))
for step in range(50):
    is_padding = (accelerator.process_index, step) == (1, 3)
    loss = model(torch.zeros(2, 4) if is_padding else torch.ones(2, 4)).square().mean()
    if loss.item() == 0:  # cause
        break
    accelerator.backward(loss)
accelerator.wait_for_everyone()
