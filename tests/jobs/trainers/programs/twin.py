"""The task that every trainer is given, and what one process with no trainer makes of it.

A step takes the next `BATCH` samples, in `PASSES` passes on each of 1, 2 or 3 ranks. Each rank
starts from other weights, and works in a folder of its own, which shows who writes.
"""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import rondel.torch as hvd

BATCH, PASSES, STEPS = 24, 2, 4
SAMPLES = BATCH * STEPS
MAX_NORM = 1.0
SGD = {"lr": 0.1, "momentum": 0.9}
ROOT = Path.cwd()
# Lightning's own launcher gives only a local rank.
_RANKS = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK"
RANK = int(next(filter(None, map(os.environ.get, _RANKS)), 0))


class Regression(nn.Module):
    def __init__(self, seed=RANK):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
        self.seen, self.dtypes, self.were_local = [], set(), []

    def forward(self, index, inputs, targets):
        outputs = self.layers(inputs.to(self.layers[0].weight.dtype))
        if self.training:
            self.seen += index.tolist()
            self.dtypes.add(outputs.dtype)
        return nn.functional.mse_loss(outputs.float(), targets.float())

    def note_pass(self):
        """Record whether the ranks' gradients differ after a backward pass."""
        gradients = hvd.allgather_object(self.layers[2].bias.grad.tolist())
        self.were_local.append(gradients[0] != gradients[-1])


class Unwatched(Regression):
    """At stages 2 and 3, no rank has a whole gradient to look at. One layer has two names."""

    def __init__(self):
        super().__init__()
        self.last = self.layers[2]

    def note_pass(self):
        pass


def samples():
    """The targets grow from step to step, so that only the later steps are clipped."""
    inputs = torch.randn(SAMPLES, 6, generator=torch.Generator().manual_seed(7))
    return [
        {"index": index, "inputs": row, "targets": row[:2] * (index // BATCH)}
        for index, row in enumerate(inputs)
    ]


def loader(ranks):
    return DataLoader(samples(), batch_size=BATCH // PASSES // ranks)


def sgd(model):
    return torch.optim.SGD(model.parameters(), **SGD)


def vector(model):
    wholes = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return nn.utils.parameters_to_vector(wholes).detach().float().clone()


def train_alone(model, data, loss_of, steps, max_norm=MAX_NORM):
    optimizer, norms = sgd(model), []
    for batch in (list(DataLoader(data, batch_size=BATCH)) * 3)[:steps]:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm).item())
        optimizer.step()
    # Clipping at every step would hide a wrong scale.
    assert steps < STEPS or max_norm > 99 or min(norms) < max_norm < max(norms), norms
    return model


def alone(steps=STEPS, max_norm=MAX_NORM):
    return train_alone(Regression(0), samples(), lambda m, batch: m(**batch), steps, max_norm)


def loss_on_all(model):
    return model.eval()(**next(iter(DataLoader(samples(), batch_size=SAMPLES)))).item()


def assert_like(model, expected, start=None, tolerance=1e-4):
    """The error counts against how far training has moved the weights."""
    assert_same_on_all(model)
    moved = vector(expected) - vector(Regression(0) if start is None else start)
    error = (vector(model) - vector(expected)).norm() / moved.norm()
    assert error < tolerance, error


def assert_same_on_all(model):
    everyone = hvd.allgather_object(vector(model).tolist())
    assert all(weights == everyone[0] for weights in everyone)


def assert_own_data(seen, steps=range(STEPS)):
    everyone = hvd.allgather_object(seen)
    assert len({len(some) for some in everyone}) == 1
    wanted = range(steps[0] * BATCH, (steps[-1] + 1) * BATCH)
    assert sorted(index for some in everyone for index in some) == list(wanted)


def assert_served(model, optimizer):
    """The trainer has split the data, and reduced once a step, with a sharded optimizer."""
    assert_own_data(model.seen)
    assert model.were_local == [True, False] * STEPS
    assert_sharded(model, optimizer)


def assert_sharded(model, optimizer):
    own = sum(state["momentum_buffer"].numel() for state in optimizer.state.values())
    assert own < sum(hvd.allgather_object(own)) == vector(model).numel()
    assert dist.get_backend() == "rondel"


def assert_only_rank_0_wrote(pattern):
    hvd.barrier()
    assert bool(list(Path.cwd().glob(pattern))) == (hvd.rank() == 0), list(Path.cwd().rglob("*"))


def saved(name):
    """Return the path of what rank 0 of this job, or of an earlier one, has saved."""
    return str(ROOT / "rank0" / name)


@contextlib.contextmanager
def refused(*words):
    with pytest.raises((hvd.RondelError, ValueError, TypeError, NotImplementedError)) as error:
        yield
    assert all(word in str(error.value) for word in words), error.getrepr(style="native")


def run_sample(heading, model, **names):
    """Run the manual's sample under the heading, which must train the model alike on all ranks."""
    page = Path(__file__).resolve().parents[4] / "docs/trainers.md"
    (sample,) = re.findall(rf"(?ms)^## {heading}\n\n```python\n(.*?)^```", page.read_text())
    before = hvd.broadcast_object(vector(model))
    exec(sample, {"model": model, "optimizer": sgd(model), "loader": loader(hvd.size())} | names)
    assert_same_on_all(model)
    assert not torch.equal(vector(model), before)


def main(cases):
    """Run the cases that the command line names."""
    (folder := ROOT / f"rank{RANK}").mkdir(exist_ok=True)
    os.chdir(folder)
    for name in sys.argv[1:]:
        cases[name]()
        print(f"passed {name}\n", end="", flush=True)
