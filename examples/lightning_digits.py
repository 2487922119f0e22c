"""Lightning trains a classifier of handwritten digits. It needs `lightning`.

    SWITCHSUM_ENABLE=1 switchsum run --topo star:2 -- python examples/lightning_digits.py

Without the variable, the same script runs on Gloo.
"""

import os

import digits
import lightning
import torch
from torch import nn

STEPS = 60


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = digits.classifier()

    def train_dataloader(self) -> object:
        return digits.batches(STEPS, self.global_rank)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main() -> None:
    per_host = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=int(os.environ["WORLD_SIZE"]) // per_host,
        devices=per_host,
        max_steps=STEPS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := Classifier())
    loss = trainer.callback_metrics["loss"]
    if trainer.is_global_zero:
        print(f"loss {loss:.3f}, accuracy {digits.accuracy(model.net):.1%}")


if __name__ == "__main__":
    main()
