"""Trains a classifier of handwritten digits, written the way that Horovod's scripts are.

    rondel run --as-horovod -np 2 python examples/horovod_digits.py

To run it without that flag, or under plain mpirun, import `rondel.torch` in place of
`horovod.torch`. The script needs scikit-learn, which the `examples` extra brings.
"""

import argparse

import horovod.torch as hvd
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.03, help="for one rank")
    parser.add_argument("--fp16-allreduce", action="store_true")
    parser.add_argument("--use-adasum", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    hvd.init()
    if arguments.device == "cuda":
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    torch.manual_seed(hvd.rank())

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
    parts = train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)
    train_x, test_x, train_y, test_y = (torch.from_numpy(p).to(arguments.device) for p in parts)
    dataset = TensorDataset(train_x, train_y)
    sampler: DistributedSampler = DistributedSampler(dataset, hvd.size(), hvd.rank())
    loader = DataLoader(dataset, arguments.batch_size, sampler=sampler)

    layers = nn.Conv2d(1, 16, 3), hvd.SyncBatchNorm(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)
    model = nn.Sequential(*layers).to(arguments.device)
    # More ranks make a larger batch, and so take a higher rate. Adasum needs no higher rate.
    rate = arguments.lr * (1 if arguments.use_adasum else hvd.size())
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.5)

    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        optimizer,
        named_parameters=model.named_parameters(),
        compression=hvd.Compression.fp16 if arguments.fp16_allreduce else hvd.Compression.none,
        op=hvd.Adasum if arguments.use_adasum else hvd.Average,
    )

    for epoch in range(arguments.epochs):
        model.train()
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

        model.eval()
        share = slice(hvd.rank(), None, hvd.size())
        with torch.no_grad():
            right = (model(test_x[share]).argmax(dim=1) == test_y[share]).sum()
        accuracy = hvd.allreduce(right, name="right", op=hvd.Sum).item() / len(test_x)
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: {accuracy:.1%} of {len(test_x)} held-out images")


if __name__ == "__main__":
    main()
