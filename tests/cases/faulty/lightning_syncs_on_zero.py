"""ranks=2 odd=0: a metric is logged with sync_dist on rank zero alone."""

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        loss = self.layer(batch).sum()
        if self.trainer.is_global_zero:  # cause
            self.log("loss", loss, sync_dist=True)  # cause
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(24, 4), batch_size=2))
