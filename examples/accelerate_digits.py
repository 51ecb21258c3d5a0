"""Trains a classifier of handwritten digits with Accelerate, and sends its gradients as bfloat16.

    rondel run -np 2 python examples/accelerate_digits.py

Only the `Accelerator` is Rondel's. The script needs the `accelerate` and `examples` extras.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import rondel.torch as hvd
from rondel.accelerate import Accelerator

BATCH_SIZE = 120  # The ranks share this batch, and each takes its share in two passes.


def main() -> None:
    accelerator = Accelerator(
        gradient_accumulation_steps=2, rondel={"compression": hvd.Compression.bf16}
    )
    torch.manual_seed(0)  # Every rank must hold out the same images.
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    train, test = random_split(TensorDataset(pixels.float() / 16, labels), [1437, 360])
    share = BATCH_SIZE // 2 // accelerator.num_processes

    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    model, optimizer, train_loader, test_loader = accelerator.prepare(
        model, optimizer, DataLoader(train, share, shuffle=True), DataLoader(test, share)
    )
    for _ in range(10):
        for images, labels in train_loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(images), labels))
                optimizer.step()
                optimizer.zero_grad()

    with torch.no_grad():
        is_right = [
            accelerator.gather_for_metrics(model(images).argmax(dim=1) == labels)
            for images, labels in test_loader
        ]
    accelerator.print(f"accuracy: {torch.cat(is_right).float().mean():.1%}")


if __name__ == "__main__":
    main()
