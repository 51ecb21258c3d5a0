"""Runs one training loop twice: as a rank of the job, and as one process on the whole batch."""

import contextlib
import warnings

import torch
from torch import nn

import rondel.torch as hvd
from harness import data, peers
from rondel._runtime import world

FEATURES = 6
ROWS = 4  # in one rank's batch
STEPS = 4
WHOLE = (False, True)
"""The values of `shard=` with which gradients are whole."""


class OneProcess:
    """What a loop needs in order to train. Here nothing of Rondel's takes part."""

    distributed = False

    def __init__(self, device):
        self.device = device
        self.ranks = range(hvd.size())  # whose data this process sees

    def wrap(self, model, optimizer, **options):
        return optimizer

    def no_sync(self, optimizer):
        return contextlib.nullcontext()

    def batch(self, index, ranks=None, shape=(FEATURES,), dtype=torch.float64):
        """Inputs and targets. Each index gives another batch."""
        shards = [data.sample(r, (ROWS, 2, *shape), dtype, index) for r in ranks or self.ranks]
        return torch.cat(shards).to(self.device).unbind(1)

    def loss(self, model, index, **options):
        inputs, targets = self.batch(index, **options)
        return nn.functional.mse_loss(model(inputs), targets)

    def losses(self, model, index, absent=()):
        """For `backward`: the ranks in `absent` have no data."""
        return lambda rank: None if rank in absent else self.loss(model, index, ranks=[rank])

    def backward(self, loss_of):
        """For losses that depend on the rank. `loss_of(rank)` is None where a rank has none."""
        losses = [loss for rank in self.ranks if (loss := loss_of(rank)) is not None]
        if losses:
            (sum(losses) / len(self.ranks)).backward()

    def steps(self, model, optimizer, indices=range(STEPS), **options):
        """The ordinary loop."""
        for index in indices:
            optimizer.zero_grad()
            self.loss(model, index, **options).backward()
            optimizer.step()


class OneRank(OneProcess):
    distributed = True

    def __init__(self, device, **options):
        super().__init__(device)
        self.options = options
        self.ranks = [hvd.rank()]
        self.optimizers = []

    def wrap(self, model, optimizer, **options):
        self.optimizers.append(hvd.distribute(model, optimizer, **self.options | options))
        return self.optimizers[-1]

    def no_sync(self, optimizer):
        return optimizer.no_sync()

    def close(self):
        for optimizer in self.optimizers:
            optimizer.close()


def network(width=16, dtype=torch.float64):
    """Float64 leaves so little rounding that any wrong gradient shows."""
    layers = nn.Linear(FEATURES, width), nn.Linear(width, width), nn.Linear(width, FEATURES)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2]).to(dtype)


def sgd(parameters, **options):
    """Unlike Adam, SGD notices a gradient's scale. With decay, it tells zero from None."""
    return torch.optim.SGD(
        parameters, **{"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01} | options
    )


def compare(train, device, tolerance=1e-11, shards=None):
    """`train(run)` returns a model, which must end alike on every rank and in one process.

    With `tolerance=None`, each weight may differ by what torch allows for its type. The ranks run
    the loop once for each of `shards`: by default, without sharding and at stages 1 and 2.
    """
    __tracebackhide__ = True
    if shards is None:
        shards = WHOLE if world.current().settings.wait == "step" else (*WHOLE, 2)
    torch.manual_seed(0)
    expected = train(OneProcess(device)).state_dict()
    for shard in shards:
        # Each rank starts from weights of its own, until wrapping gives it those of rank 0.
        torch.manual_seed(hvd.rank())
        run = OneRank(device, shard=shard)
        with contextlib.closing(run), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            weights = train(run).state_dict()
        peers.assert_same_bits(*weights.values())
        limits = {} if tolerance is None else {"rtol": 0, "atol": tolerance}
        note = f"With shard={shard}: {{}}".format if shard else None
        torch.testing.assert_close(weights, expected, **limits, msg=note)
        assert not caught, [str(warning.message) for warning in caught]
