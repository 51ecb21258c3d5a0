"""The Python samples of the pages about the interface. A page's samples share their names."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import data, peers, stage3
from torch import nn

import rondel.torch as hvd

ROOT = Path(__file__).resolve().parents[3]
PAGES = (
    "docs/usage.md",
    "docs/training.md",
    "docs/ddp.md",
    "docs/timeline.md",
    "docs/sharding.md",
    "docs/stage3.md",
    "docs/checkpoints.md",
    "docs/slow-links.md",
)

pytestmark = [
    pytest.mark.layouts("openmpi-2-shm"),
    pytest.mark.several_ranks,
    pytest.mark.gpu(None),
]


def test_the_readme_has_a_whole_script_that_trains():
    names = run_samples("README.md", {})
    assert names["model"].weight.grad is not None


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_run(page, rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    names = {
        "os": os,
        "torch": torch,
        "hvd": hvd,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "loss_function": nn.functional.mse_loss,
        "dataset": torch.utils.data.TensorDataset(*data.sample(0, (2, 840, 3))),
        "batches": list(data.sample(rank, (20, 2, 4, 3))),
    }
    run_samples(page, names)


def run_samples(page, names):
    samples = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / page).read_text())
    assert samples
    for sample in samples:
        exec(compile(sample, page, "exec"), names)
    if hasattr(names["optimizer"], "close"):
        peers.assert_same_bits(*map(stage3.whole, names["model"].parameters()))
        names["optimizer"].close()
    if dist.is_initialized():
        dist.destroy_process_group()
    return names
