"""accelerate shards the model as its config says. Simulated GPUs compute no loss, so this prints the shards."""

import accelerate
import planting
import torch

accelerator = accelerate.Accelerator()
model = planting.model()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for _ in range(3):
    accelerator.backward(model(planting.batch().to(accelerator.device)).pow(2).mean())
    optimizer.step()
planting.report([list(each.to_local().shape) for each in model.parameters()], accelerator.device)
accelerator.end_training()
