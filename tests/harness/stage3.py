"""Compares a loop at stage 3, where each rank has only a part of the weights, with one process."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rondel.torch as hvd
from harness import peers
from harness.layouts import LOOPS
from harness.training import FEATURES, OneProcess, OneRank

# The stand-in's tensors pass for a GPU's only before Rondel, and not before FSDP.
MARKS = [pytest.mark.layouts(*LOOPS), pytest.mark.gpu(None, "cuda"), pytest.mark.several_ranks]
WIDTH = 10


@pytest.fixture(autouse=True)
def without_torchs_group():
    """Stage 3 starts torch.distributed, which the next case must not find."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


class Block(nn.Module):
    """Its gate has fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH)
        self.gate = nn.Linear(WIDTH, 1)

    def forward(self, inputs, gated=True):
        change = self.down(self.up(inputs).tanh())
        return inputs + (change * self.gate(inputs).sigmoid() if gated else change)


class Net(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, FEATURES)
        self.to(dtype)

    def forward(self, inputs, path=range(3), call=nn.Module.__call__, **options):
        hidden = self.stem(inputs)
        for index in path:
            hidden = call(self.blocks[index], hidden, **options)
        return self.head(hidden)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def weights_of(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def assert_same(model, twin, tolerance=1e-11):
    __tracebackhide__ = True
    weights = weights_of(model)
    peers.assert_same_bits(*weights.values())
    torch.testing.assert_close(weights, twin.state_dict(), rtol=0, atol=tolerance)


def compare(train, device, tolerance=1e-11, **options):
    """`train(run)` returns a model, which must end alike at stage 3 and in one process."""
    __tracebackhide__ = True
    torch.manual_seed(0)
    expected = train(OneProcess(device))
    torch.manual_seed(hvd.rank())
    run = OneRank(device, shard=3, **options)
    with contextlib.closing(run), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = train(run)
    assert_same(model, expected, tolerance)
    assert any(hasattr(parameter, "device_mesh") for parameter in model.parameters())
    assert not caught, [str(warning.message) for warning in caught]
    return model
