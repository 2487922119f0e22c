"""Lightning. It logs with `sync_dist` in training, and in validation, which is inference mode."""

import os

import lightning
import task
import torch
from torch import nn
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = task.classifier()
        self.losses = []

    def loss(self, name, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log(name, loss, sync_dist=True)
        return loss

    def training_step(self, batch):
        return self.loss("training", batch)

    def validation_step(self, batch):
        self.loss("validation", batch)

    def on_train_batch_end(self, *_):
        self.losses.append(self.trainer.callback_metrics["training"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=task.RATE)


hosts = int(os.environ["WORLD_SIZE"])
model = Classifier()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    num_nodes=hosts,
    devices=1,
    max_epochs=1,
    logger=False,
    enable_progress_bar=False,
)
training = DataLoader(task.points(task.STEPS * task.BATCH * hosts), task.BATCH)
validation = DataLoader(task.points(4 * task.BATCH, seed=1), task.BATCH)
trainer.fit(model, training, validation)
[validated] = trainer.validate(model, validation)
task.finish([*model.losses, validated["validation"]], model.parameters())
