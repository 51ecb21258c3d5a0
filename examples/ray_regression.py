"""Fits a linear model on actors of Ray's, which keep the model between the driver's calls.

    python examples/ray_regression.py [--workers 2]

The script joins the cluster in RAY_ADDRESS, or starts a local one. It needs the `ray` extra.
"""

import argparse

import ray
import torch

import rondel.torch as hvd
from rondel.ray import RayExecutor


class Trainer:
    """Each rank makes one object of this class."""

    def __init__(self, lr: float) -> None:
        self.model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=lr)
        self.optimizer = hvd.distribute(self.model, optimizer)
        torch.manual_seed(hvd.rank())  # Each rank has rows of its own.
        self.rows = torch.randn(256, 8)
        self.targets = self.rows @ torch.arange(8.0)[:, None] + 0.1 * torch.randn(256, 1)

    def epoch(self) -> float:
        for rows, targets in zip(self.rows.split(32), self.targets.split(32), strict=True):
            self.optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(self.model(rows), targets)
            loss.backward()
            self.optimizer.step()
        return hvd.allreduce(loss.detach()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    executor = RayExecutor(num_workers=parser.parse_args().workers)

    ray.init()
    executor.start(Trainer, executable_kwargs={"lr": 0.1})
    for epoch in range(5):
        losses = executor.execute(lambda trainer: trainer.epoch())
        print(f"epoch {epoch}: loss {losses[0]:.4f}")
    weights = executor.execute_single(lambda trainer: trainer.model.weight[0].tolist())
    print("weights:", " ".join(f"{weight:.2f}" for weight in weights))
    executor.shutdown()


if __name__ == "__main__":
    main()
