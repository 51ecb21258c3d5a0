"""Several backward passes to a step, and gradients that are summed, predivided or compressed."""

import pytest
import torch
from harness.layouts import FEW
from harness.training import STEPS, network, sgd

import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)


def accumulate(run, model, optimizer, passes_by_step, scale=1):
    for step, passes in enumerate(passes_by_step):
        optimizer.zero_grad()
        for index in range(passes):
            (run.loss(model, 10 * step + index) * scale).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("declared", "passes_by_step"),
    [(3, [3, 3, 3]), (1, [3, 1, 2]), (8, [8, 3, 8]), (2, [3, 5, 2])],
    ids=["declared", "undeclared", "epoch_ends_early", "more_than_declared"],
)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["average", "sum"])
def test_passes_add_up(like_one_process, declared, passes_by_step, op, size):
    def train(run):
        model = network()
        options = {"backward_passes_per_step": declared, "op": op, "bucket_bytes": 1000}
        optimizer = run.wrap(model, sgd(model.parameters(), lr=0.02), **options)
        scale = size if op == hvd.Sum and not run.distributed else 1
        accumulate(run, model, optimizer, passes_by_step, scale)
        return model

    like_one_process(train)


def test_no_sync(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=1000)
        for step in range(STEPS):
            optimizer.zero_grad()
            with run.no_sync(optimizer):
                run.loss(model, 10 + step).backward()
                run.loss(model, 20 + step).backward()
            if step != 2:  # There it is left to step() to reduce.
                run.loss(model, step).backward()
            optimizer.step()
        return model

    like_one_process(train)


def test_ranks_make_different_numbers_of_passes_under_no_sync(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters(), lr=0.02))
        for step in range(STEPS):
            optimizer.zero_grad()
            with run.no_sync(optimizer):
                for extra in range(hvd.size()):
                    run.backward(run.losses(model, 10 * step + extra, absent=range(extra + 1)))
            run.loss(model, step).backward()
            optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.several_ranks
@pytest.mark.parametrize("how", ["declared", "no_sync"])
def test_only_the_last_pass_sends_anything(run, counted, how):
    model = network()
    passes = 2 if how == "declared" else 1
    optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=passes)
    with counted() as first, optimizer.no_sync() if how == "no_sync" else torch.enable_grad():
        run.loss(model, 0).backward()
    with counted() as last:
        run.loss(model, 1).backward()
    assert not any(first.values())
    assert last["operations"] > 0


@pytest.mark.parametrize("declared", [1, 2])
def test_a_layer_used_only_in_the_first_pass(like_one_process, declared):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=declared)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            run.loss(torch.nn.Sequential(model[0], model[4]), 10 + step).backward()
            optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.parametrize("set_to_none", [True, False], ids=["to_none", "to_zero"])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["average", "sum"])
def test_a_pass_that_is_thrown_away(like_one_process, op, set_to_none, size):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters(), lr=0.02), op=op)
        scale = size if op == hvd.Sum and not run.distributed else 1
        for step in range(STEPS):
            run.loss(model, 10 + step).backward()
            model.zero_grad(set_to_none)
            (run.loss(model, step) * scale).backward()
            optimizer.step()
        return model

    like_one_process(train)


def test_a_predivide_factor(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), gradient_predivide_factor=3.0)
        accumulate(run, model, optimizer, [1, 2, 1])
        return model

    like_one_process(train)


@pytest.mark.parametrize(("declared", "passes"), [(1, 1), (2, 2), (1, 2)])
def test_fp16_compression(like_one_process, declared, passes):
    def train(run):
        model = network(dtype=torch.float32)
        options = {"compression": hvd.Compression.fp16, "backward_passes_per_step": declared}
        optimizer = run.wrap(model, sgd(model.parameters()), **options)
        for step in range(STEPS):
            optimizer.zero_grad()
            for index in range(passes):
                run.loss(model, 10 * step + index, dtype=torch.float32).backward()
            optimizer.step()
        return model

    # The weights move by about 0.1, and float16 keeps three digits of that.
    like_one_process(train, tolerance=3e-4)


@pytest.mark.several_ranks
def test_fp16_compression_halves_the_traffic(run, counted):
    def sent(compression):
        model = network(width=300, dtype=torch.float32)
        optimizer = sgd(model.parameters())
        run.wrap(model, optimizer, compression=compression, algorithm="ring")
        run.steps(model, optimizer, dtype=torch.float32)
        with counted() as counts:
            run.loss(model, 0, dtype=torch.float32).backward()
        return counts["sent"]

    assert sent(hvd.Compression.fp16) == pytest.approx(sent(hvd.Compression.none) / 2, rel=0.05)
