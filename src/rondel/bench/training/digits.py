"""This benchmark fully trains a classifier of handwritten digits with each slow-link option."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tabulate import tabulate
from torch import Tensor, nn

from rondel.bench.job import BenchJob
from rondel.bench.outcome import Outcome
from rondel.bench.training import trainers

_BATCH, _PERIOD = 120, 8


def run(job: BenchJob, *, contenders: Sequence[str], epochs: int, iters: int) -> Outcome:
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32")
    parts = train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)
    data = [torch.from_numpy(part).to(job.device.place) for part in parts]
    job.introduce(
        f"A 64-512-512-10 network, SGD with momentum, {epochs} epochs in batches of {_BATCH}: "
        f"the mean of {iters} seeds.",
        "Bytes are those that left rank 0's host, by the counters of its interfaces, from the "
        "first broadcast on.\n",
    )
    rows: list[dict[str, Any]] = []
    for name in dict.fromkeys(["none", *contenders]):
        _train(job, name, data, 1, 0)  # No contender is charged for what loads only once.
        runs = [_train(job, name, data, epochs, seed) for seed in range(iters)]
        means = {key: torch.tensor([r[key] for r in runs]).double().mean(0) for key in runs[0]}
        rows.append({"method": name} | {key: mean.tolist() for key, mean in means.items()})
    plain = rows[0]["bytes"]
    table = [
        [r["method"], r["bytes"] / 1e6, plain / max(r["bytes"], 1), r["accuracy"], r["seconds"][-1]]
        for r in rows
    ]
    headers = ["", "MB", "times fewer", "held-out accuracy", "seconds"]
    job.say(tabulate(table, headers, floatfmt=("", ".1f", ".1f", ".1%", ".2f")))
    return Outcome({"epochs": epochs, "rows": rows})


def _train(job: BenchJob, name: str, data: list[Tensor], epochs: int, seed: int) -> dict[str, Any]:
    images, test_images, labels, test_labels = data
    torch.manual_seed(seed)
    layers = nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    model = nn.Sequential(*layers).to(job.device.place)
    job.comm.Barrier()
    sent, start = _bytes_sent(), time.perf_counter()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = trainers.distribute_with(name, model, optimizer, period=_PERIOD)
    seconds, losses = [], []
    for _ in range(epochs):
        total = images.new_zeros(())
        for batch in torch.randperm(len(images)).to(images.device).split(_BATCH):
            share = batch[job.rank :: job.size]
            loss = nn.functional.cross_entropy(model(images[share]), labels[share], reduction="sum")
            optimizer.zero_grad()
            (loss * job.size / len(batch)).backward()
            optimizer.step()
            total += loss.detach()
        losses.append(total.item() / len(images))
        seconds.append(time.perf_counter() - start)
    optimizer.average_weights()
    optimizer.close()
    job.comm.Barrier()
    sent = _bytes_sent() - sent
    with torch.no_grad():
        accuracy = (model(test_images).argmax(1) == test_labels).float().mean().item()
    losses = torch.tensor(job.comm.allgather(losses)).sum(0).tolist()
    return {"bytes": sent, "accuracy": accuracy, "seconds": seconds, "losses": losses}


def _bytes_sent() -> int:
    lines = Path("/proc/net/dev").read_text().replace(":", " ").splitlines()[2:]
    return sum(int(words[9]) for words in map(str.split, lines) if words[0] != "lo")
