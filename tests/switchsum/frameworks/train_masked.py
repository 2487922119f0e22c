"""Lightning with a masked model: whole, resumed, and with two optimizers that the script steps."""

import os

import lightning
import task
import torch
from torch import nn
from torch.utils.data import DataLoader

import switchsum


class Classifier(lightning.LightningModule):
    def __init__(self, automatic):
        super().__init__()
        self.net, self.losses = task.classifier(), []
        self.masking = switchsum.BlockMasking(self.net, block=32, every=4, regrow=0.2)
        self.automatic_optimization = automatic

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        if self.automatic_optimization:
            return loss
        self.zero_grad()
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
        return None

    def configure_optimizers(self):
        parts = [self.net] if self.automatic_optimization else [self.net[:2], self.net[2:]]
        return [torch.optim.SGD(part.parameters(), task.RATE, 0.5) for part in parts]


def fit(model, epochs, checkpoint=None):
    hosts = int(os.environ["WORLD_SIZE"])
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", num_nodes=hosts, devices=1, max_epochs=epochs, **quiet
    )
    points = DataLoader(task.points(task.STEPS // 2 * task.BATCH * hosts), task.BATCH)
    trainer.fit(model, points, ckpt_path=checkpoint)
    return trainer


fit(whole := Classifier(automatic=True), 2)
fit(Classifier(automatic=True), 1).save_checkpoint("half.ckpt")
fit(resumed := Classifier(automatic=True), 2, "half.ckpt")
before = switchsum.stats()["bytes"]["peer"]
fit(manual := Classifier(automatic=False), 2)
task.finish(
    manual.losses,
    [*whole.state_dict().values(), *manual.state_dict().values()],
    resumed=resumed.losses == whole.losses[task.STEPS // 2 :],
    zeros=whole.net[2].weight.eq(0).float().mean().item(),
    manual_peer_bytes=switchsum.stats()["bytes"]["peer"] - before,
)
