"""Trains a classifier of handwritten digits on several processes.

    rondel run -np 2 python examples/digits.py [--device cuda]

The loop is ordinary PyTorch, and the numbered comments mark what makes it data-parallel.
The script needs scikit-learn and tqdm, which the `examples` extra brings.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import rondel.torch as hvd

EPOCHS = 20
BATCH_SIZE = 120  # The ranks share this batch, so any number of ranks takes the same steps.


def load_data(device: torch.device) -> list[torch.Tensor]:
    """Return training images and held-out images of 8 x 8 pixels, and the labels of each."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32")
    parts = train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)
    return [torch.from_numpy(part).to(device) for part in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    # 0. With GPUs, each rank takes one of its own.
    device = hvd.select_gpu() if parser.parse_args().device == "cuda" else torch.device("cpu")

    # The model is small, so one thread is enough, and ranks do not fight over cores.
    torch.set_num_threads(1)
    # With one seed, every rank shuffles alike, so their shares of a batch never overlap.
    torch.manual_seed(0)

    train_images, test_images, train_labels, test_labels = load_data(device)
    model = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    # 1. Join the job. Every rank gets rank 0's weights, and backward() now averages gradients.
    optimizer = hvd.distribute(model, optimizer)
    rank, size = hvd.rank(), hvd.size()

    progress = trange(EPOCHS, desc="training", unit="epoch", disable=rank != 0)
    for _ in progress:
        for batch in torch.randperm(len(train_images)).to(device).split(BATCH_SIZE):
            # 2. Each rank takes its share of the batch. Shares can differ by an image, so the loss
            #    is divided by the mean share: then every image weighs the same.
            share = batch[rank::size]
            scores = model(train_images[share])
            loss = nn.functional.cross_entropy(scores, train_labels[share], reduction="sum")
            loss = loss / (len(batch) / size)

            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        # 3. Every rank must make every collective call, even if only one shows the result.
        progress.set_postfix(loss=hvd.allreduce(loss.detach()).item(), refresh=False)

    # 4. Each rank tests its share of the held-out images, and the counts are added up.
    with torch.no_grad():
        guesses = model(test_images[rank::size]).argmax(dim=1)
    right = hvd.allreduce((guesses == test_labels[rank::size]).sum(), op=hvd.Sum).item()

    if rank == 0:
        print(f"accuracy: {right / len(test_images):.1%} of {len(test_images)} held-out images")
        print(hvd.describe())
        print(optimizer.describe())


if __name__ == "__main__":
    main()
