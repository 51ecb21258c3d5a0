"""Models of unusual build, and models that change after wrapping."""

import copy

import pytest
import torch
from harness.layouts import FEW, LOOPS
from harness.training import FEATURES, STEPS, network, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)

BUCKETS = pytest.mark.parametrize("bucket_bytes", [None, 1], ids=["one_bucket", "many_buckets"])


@BUCKETS
def test_tied_weights(like_one_process, bucket_bytes):
    def train(run):
        model = network(width=FEATURES)
        model[4].weight = model[0].weight
        run.steps(model, run.wrap(model, sgd(model.parameters()), bucket_bytes=bucket_bytes))
        return model

    like_one_process(train)


# Each runs the layers `a`, `b` and `c`; `saved` is a checkpoint.
CHECKPOINTS = {
    "middle": lambda saved, a, b, c, x: c(saved(b, a(x))),
    "last": lambda saved, a, b, c, x: saved(c, b(a(x))),
    "all": lambda saved, a, b, c, x: saved(c, saved(b, saved(a, x))),
    "one_block_twice": lambda saved, a, b, c, x: c(saved(b, saved(b, a(x)).tanh())),
    "inside_and_outside": lambda saved, a, b, c, x: c(b(saved(b, a(x)).tanh())),
    "nested": lambda saved, a, b, c, x: saved(lambda y: saved(c, b(y)), a(x)),
}


@BUCKETS
@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non_reentrant"])
@pytest.mark.parametrize("where", CHECKPOINTS)
def test_checkpoints(like_one_process, where, reentrant, bucket_bytes):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=bucket_bytes)

        def saved(function, inputs):
            if not torch.is_grad_enabled():  # An outer checkpoint's first pass.
                return function(inputs)
            return checkpoint(function, inputs, use_reentrant=reentrant)

        for step in range(STEPS):
            optimizer.zero_grad()
            loss = run.loss(
                lambda x: CHECKPOINTS[where](saved, *model[::2], x.requires_grad_()), step
            )
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # Needs the final averages.
            optimizer.step()
        return model

    like_one_process(train)


@BUCKETS
def test_freezing_and_unfreezing(like_one_process, bucket_bytes):
    def train(run):
        model = network()
        model[0].requires_grad_(False)
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=bucket_bytes)
        run.steps(model, optimizer, [0, 1])
        model[0].requires_grad_(True)
        run.steps(model, optimizer, [2, 3])
        model[2].requires_grad_(False)
        run.steps(model, optimizer, [4, 5])
        model[2].requires_grad_(True)
        run.steps(model, optimizer, [6, 7])
        return model

    like_one_process(train)


def test_an_unfrozen_layer_is_averaged_before_clipping(like_one_process):
    def train(run):
        model = network()
        model[0].requires_grad_(False)
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(STEPS):
            model[0].requires_grad_(step >= 2)
            optimizer.zero_grad()
            run.loss(model, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    like_one_process(train)


@BUCKETS
def test_add_param_group(like_one_process, bucket_bytes):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model[2:].parameters()), bucket_bytes=bucket_bytes)
        run.steps(model, optimizer, [0, 1])
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.03})
        run.steps(model, optimizer, [2, 3, 4])
        return model

    like_one_process(train)


def test_a_cast_after_wrapping(like_one_process):
    def train(run):
        model = network(dtype=torch.float32)
        optimizer = run.wrap(model, sgd(model.parameters(), momentum=0))
        run.steps(model, optimizer, dtype=torch.float32)
        run.steps(model.double(), optimizer)
        return model

    like_one_process(train, tolerance=1e-6)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "abandoned"])
def test_a_new_optimizer_round_the_same_model(like_one_process, closed):
    def train(run):
        model = network()
        # If this one's hooks still fired, its sums would show in the weights.
        old = run.wrap(model, sgd(model.parameters(), lr=0.0), op=hvd.Sum)
        run.steps(model, old)
        if closed and run.distributed:
            old.close()
        run.steps(model, run.wrap(model, sgd(model.parameters())))
        return model

    like_one_process(train)


def test_a_closed_optimizer_trains_alone(run, counted):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters(), momentum=0))
    run.steps(model, optimizer)
    optimizer.close()
    twin = copy.deepcopy(model)
    with counted() as counts:
        run.steps(model, optimizer)
    run.steps(twin, sgd(twin.parameters(), momentum=0))
    assert not any(counts.values())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@BUCKETS
def test_channels_last(like_one_process, bucket_bytes):
    def train(run):
        layers = nn.Conv2d(3, 40, 3, padding=1), nn.Tanh(), nn.Conv2d(40, 3, 3, padding=1)
        model = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=bucket_bytes)
        run.steps(model, optimizer, shape=(3, 5, 4))
        assert all(p.grad.stride() == p.stride() for p in model.parameters())
        return model

    like_one_process(train)


@pytest.mark.several_ranks
def test_channels_last_on_one_rank_is_refused(run, rank):
    model = nn.Conv2d(3, 3, 3, padding=1).double()
    if rank == 1:
        model.to(memory_format=torch.channels_last)
    optimizer = run.wrap(model, sgd(model.parameters()))
    with pytest.raises(hvd.MismatchError, match=r"rank 1 +weight .* with strides \[27, 1, 9, 3\]"):
        run.steps(model, optimizer, shape=(3, 5, 4))


def test_parameters_of_every_type_and_shape(like_one_process):
    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.float16, torch.complex64
    shapes = (), (0,), (3, 1), (9001,)

    def train(run):
        model = nn.ParameterList(torch.zeros(s, dtype=dtype) for s in shapes for dtype in dtypes)
        optimizer = run.wrap(model, torch.optim.SGD(model.parameters(), lr=1))

        def loss_of(rank):
            slopes = [(index + 1.0) * (rank + 1) for index in range(len(model))]
            return sum((s * p).real.double().sum() for s, p in zip(slopes, model, strict=True))

        for _ in range(2):
            optimizer.zero_grad()
            run.backward(loss_of)
            optimizer.step()
        return model

    like_one_process(train, tolerance=None)


def test_autocast(like_one_process, device):
    def train(run):
        model = network(dtype=torch.float32)
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(2):

            def loss_of(rank, step=step):
                with torch.autocast(device.type, torch.bfloat16):
                    return run.loss(model, step, ranks=[rank], dtype=torch.float32)

            optimizer.zero_grad()
            run.backward(loss_of)
            optimizer.step()
        return model

    # The weights move by about 0.05, and bfloat16 keeps two digits of that.
    like_one_process(train, tolerance=5e-4)


def test_training_goes_on_after_backward_raises_on_every_rank(like_one_process):
    def fail(gradient):
        raise ZeroDivisionError

    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=1)
        run.steps(model, optimizer)
        hidden = model[0](run.batch(0)[0])
        hidden.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            model[1:](hidden).sum().backward()
        run.steps(model, optimizer)
        return model

    like_one_process(train)


DIFFERENCES = {
    "width": lambda: network(width=17),
    "dtype": lambda: network(dtype=torch.float32),
    "depth": lambda: network().append(nn.Linear(FEATURES, FEATURES).double()),
}


@pytest.mark.several_ranks
@pytest.mark.parametrize("what", DIFFERENCES)
@pytest.mark.parametrize("by", ["distribute", "DistributedOptimizer"])
def test_different_models_name_the_first_parameter_that_differs(run, by, what, rank, size):
    model = DIFFERENCES[what]() if rank == size - 1 else network()
    optimizer = sgd(model.parameters())
    with pytest.raises(hvd.MismatchError, match=r"5\.weight" if what == "depth" else r"0\.weight"):
        if by == "distribute":
            hvd.distribute(model, optimizer)
        else:
            hvd.DistributedOptimizer(optimizer, model.named_parameters())
            run.steps(model, optimizer, dtype=model[0].weight.dtype)
    assert hvd.allreduce(torch.tensor(rank), op=hvd.Max) == size - 1


@pytest.mark.layouts(*LOOPS)
def test_a_move_to_another_device_and_memory_format_after_wrapping(like_one_process, device):
    def train(run):
        model = nn.Conv2d(3, 3, 3, padding=1).double().cpu()
        optimizer = run.wrap(model, sgd(model.parameters()))
        model.to(device, memory_format=torch.channels_last)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(model, step, shape=(3, 5, 4)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    like_one_process(train)
