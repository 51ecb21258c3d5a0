"""Lets the gradients' noise set the batch size, while it trains a classifier of handwritten digits.

    rondel run -np 2 python examples/adaptive_batch.py

A batch much smaller than the noise scale spends exchanges on noise, and a much larger one wastes
samples. So the batch follows that scale, which tends to grow as the model learns. Measuring the
scale takes two ranks or more. The script needs scikit-learn, which the `examples` extra brings.
"""

import torch
from digits import load_data
from torch import nn

import rondel.torch as hvd

EPOCHS = 20
SMALLEST_BATCH, LARGEST_BATCH = 16, 256  # These count the images of all ranks together.


def main() -> None:
    torch.manual_seed(0)
    train_images, test_images, train_labels, test_labels = load_data(torch.device("cpu"))
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    share = max(SMALLEST_BATCH // size, 1)

    # 1. The monitor compares each rank's own gradient with the mean of all.
    monitor = hvd.GradientMonitor(batch_size=share, decay=0.95)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = hvd.distribute(model, optimizer, monitor=monitor)

    for epoch in range(1, EPOCHS + 1):
        steps = len(train_images) // (share * size)
        batches = torch.randperm(len(train_images))[: steps * share * size].view(steps, size, share)
        for own in batches[:, rank]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(train_images[own]), train_labels[own]).backward()
            optimizer.step()

        # 2. The monitor's figures are the same on every rank, so all ranks choose the same batch.
        if (noise := monitor.noise_scale) is not None:
            if rank == 0:
                print(
                    f"epoch {epoch:2}: {steps:2} steps of {share * size:3} images, "
                    f"variance {monitor.variance:.4f}, noise scale {noise:.0f}"
                )
            # The estimate is noisy itself, so the batch only grows, and at most doubles.
            wanted = min(noise, 2 * share * size, LARGEST_BATCH)
            share = monitor.batch_size = max(share, int(wanted) // size)

    with torch.no_grad():
        accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
    if rank == 0:
        print(f"accuracy: {accuracy:.1%} of {len(test_images)} held-out images")


if __name__ == "__main__":
    main()
