"""Fits a linear model on tasks of Spark's, and brings the weights back to the driver.

    python examples/spark_regression.py [--ranks 2]
    spark-submit --master URL examples/spark_regression.py --ranks 8

With no master, the script starts a local Spark. It needs the `spark` extra, and Java.
"""

import argparse
import os

import pyspark

import rondel.spark


def train(lr: float) -> list[float]:
    import torch  # Only the ranks need torch.

    import rondel.torch as hvd

    model = torch.nn.Linear(8, 1)
    optimizer = hvd.distribute(model, torch.optim.SGD(model.parameters(), lr=lr))
    torch.manual_seed(hvd.rank())  # Each rank has rows of its own.
    all_rows = torch.randn(256, 8)
    all_targets = all_rows @ torch.arange(8.0)[:, None] + 0.1 * torch.randn(256, 1)
    for epoch in range(5):
        for rows, targets in zip(all_rows.split(32), all_targets.split(32), strict=True):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(rows), targets)
            loss.backward()
            optimizer.step()
        mean = hvd.allreduce(loss.detach()).item()
        if hvd.rank() == 0:  # The driver shows what the ranks print.
            print(f"epoch {epoch}: loss {mean:.4f}")
    return model.weight[0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    ranks = parser.parse_args().ranks

    settings = pyspark.SparkConf().setAppName("regression")
    if "PYSPARK_GATEWAY_PORT" not in os.environ:  # spark-submit sets this, and the master.
        settings.setMaster(f"local[{ranks}]")
    with pyspark.SparkContext(conf=settings):
        weights = rondel.spark.run(train, kwargs={"lr": 0.1}, num_proc=ranks)[0]
    print("weights:", " ".join(f"{weight:.2f}" for weight in weights))


if __name__ == "__main__":
    main()
