"""Trains a classifier of handwritten digits in Lightning, with a sharded optimizer.

    rondel run -np 2 python examples/lightning_digits.py

Only the strategy is Rondel's. The script needs the `lightning` and `examples` extras.
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from rondel.lightning import RondelStrategy

BATCH_SIZE = 120  # The ranks share this batch.


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        is_right = self.layers(images).argmax(dim=1) == labels
        self.log("accuracy", is_right.float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main() -> None:
    torch.manual_seed(0)  # Every rank must hold out the same images.
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    train, test = random_split(TensorDataset(pixels.float() / 16, labels), [1437, 360])

    trainer = lightning.Trainer(
        strategy=RondelStrategy(shard=True),
        max_epochs=10,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    share = BATCH_SIZE // trainer.world_size
    trainer.fit(Classifier(), DataLoader(train, share, shuffle=True), DataLoader(test, share))
    trainer.print(f"accuracy: {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
