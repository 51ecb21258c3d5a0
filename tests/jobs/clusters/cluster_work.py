"""What the ranks do, on Ray and on Spark. The clusters' processes import this module."""

import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import psutil

import rondel

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[2]
_KEPT = []


def train(rank, size, wrap):
    """Return the weights after some steps, in which this rank sees only its own rows."""
    import torch

    torch.manual_seed(0)
    rows, targets = torch.randn(12, 5).double(), torch.randn(12, 2).double()
    torch.manual_seed(rank)  # Rank 0's weights must win.
    model = torch.nn.Linear(5, 2).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model = wrap(model, optimizer)
    for _ in range(5):
        optimizer.zero_grad()
        (model(rows[rank::size]) - targets[rank::size]).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def train_with_rondel():
    import rondel.torch as hvd

    def wrap(model, optimizer):
        hvd.distribute(model, optimizer)
        return model

    hvd.init()
    return train(hvd.rank(), hvd.size(), wrap)


def drift():
    """Leave the ranks with different weights, which only the check at their end can find."""
    import torch

    import rondel.torch as hvd

    def wrap(model, optimizer):
        _KEPT.extend([model, hvd.distribute(model, optimizer)])
        return model

    hvd.init()
    train(hvd.rank(), hvd.size(), wrap)
    with torch.no_grad():
        _KEPT[0].bias += hvd.rank()


class Unreadable:
    """It can be pickled, but not unpickled."""

    def __reduce__(self):
        return int, ("no number",)


def assert_like_one_process(weights, ranks):
    assert len(weights) == ranks and all(own == weights[0] for own in weights)
    np.testing.assert_allclose(weights[0], train(0, 1, lambda model, _: model), atol=1e-12)


def total(scale=1, *, offset=0):
    rondel.init()
    own = np.array(scale * (rondel.rank() + 1))
    return int(rondel.allreduce(own, op=rondel.Sum)) + offset + rondel.rank()


def place():
    rondel.init()
    own = rondel.rank(), rondel.size(), rondel.local_rank(), rondel.local_size()
    return own, dict(os.environ), rondel.describe()


def assert_places(places, ranks):
    assert len(places) == ranks
    for rank, (own, variables, description) in enumerate(places):
        assert own == (rank, ranks, rank, ranks)
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"
        assert [int(variables[name]) for name in names] == [*own, 0]
        names = "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"
        assert [int(variables[f"HOROVOD_{name}"]) for name in names] == [*own, 0, 1]
        assert variables["MASTER_ADDR"] == "127.0.0.1"
        assert "shared memory" in description and "Rondel's store" in description


def secret_and_command_lines():
    """Return the secret, and the command lines of this rank and of all that has started it."""
    rank = psutil.Process()
    return os.environ["RONDEL_SECRET"], repr([p.cmdline() for p in (rank, *rank.parents())])


def fail(how):
    """Rank 1 fails, while the others wait for it."""
    if how != "before init":
        rondel.init()
    if os.environ["RANK"] != "1":
        return total()
    if how == "return":
        return None
    if how == "exit":
        sys.exit(3)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        raise KeyError("no such shard")
    finally:
        if how == "finally":
            rondel.shutdown()


FAILURES = [
    ("raise", KeyError, "no such shard"),
    ("before init", KeyError, "no such shard"),
    ("finally", KeyError, "no such shard"),
    ("exit", rondel.RondelError, r"rank 1 on \S+ SystemExit: 3"),
]


def assert_ended(pids):
    processes = []
    for pid in pids:
        try:
            processes.append(psutil.Process(pid))
        except psutil.NoSuchProcess:
            continue
    _, alive = psutil.wait_procs(processes, timeout=15)
    assert not alive


def samples(heading):
    """Return the code in a section of the manual's page, with the lines that it prints."""
    section = (ROOT / "docs/ray-spark.md").read_text().split(f"\n## {heading}\n")[1]
    found = re.findall(
        r"(?ms)^```python\n(.*?)^```\n\n```text\n(.*?)^```", section.split("\n## ")[0]
    )
    assert found
    return found
