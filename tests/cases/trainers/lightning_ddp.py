"""Lightning's Trainer, which is rank 0 and starts the other rank itself."""

import lightning
import planting
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = planting.model()

    def training_step(self, batch):
        self.loss = self.model(batch).pow(2).mean()
        return self.loss

    def on_train_end(self):
        planting.report(self.loss.item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


loader = torch.utils.data.DataLoader(torch.linspace(0, 1, 96).view(12, 8), batch_size=2)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(Module(), loader)
