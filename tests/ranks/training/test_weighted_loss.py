"""Every token of a step weighs the same, however tokens fall among ranks and micro-batches."""

import contextlib

import pytest
import torch
from harness import data
from harness.layouts import LOOPS
from harness.training import FEATURES, network, sgd

import rondel.torch as hvd

pytestmark = pytest.mark.layouts("alone", *LOOPS)

COUNTS = [[10, 1000, 0], [0, 0, 0], [7, 1, 300]]  # by micro-batch and rank


def token_losses(run, model, rank, part, step):
    rows = data.sample(rank, (COUNTS[part][rank % 3], 2, FEATURES), torch.float64, 3 * step + part)
    inputs, targets = rows.to(run.device).unbind(1)
    return (model(inputs) - targets).square().sum(1)


def backward(run, model, step, parts, block=contextlib.nullcontext):
    if not run.distributed:
        losses = [token_losses(run, model, r, part, step) for r in run.ranks for part in parts]
        return torch.cat(losses).mean().backward()
    for part in parts:
        losses = token_losses(run, model, hvd.rank(), part, step)
        with contextlib.nullcontext() if part == parts[-1] else block():
            count = torch.tensor(len(losses)) if part else len(losses)
            hvd.weighted_loss(losses.sum(), count).backward()


@pytest.mark.parametrize("clear", ["optimizer", "model", "zeros"])
@pytest.mark.parametrize("style", ["single", "undeclared", "declared", "no_sync", "sum", "wait"])
def test_unequal_micro_batches(like_one_process, request, style, clear):
    if style == "wait":
        request.getfixturevalue("restart")(RONDEL_WAIT="step")

    def train(run):
        model = network()
        options = {"declared": {"backward_passes_per_step": 3}, "sum": {"op": hvd.Sum}}
        optimizer = run.wrap(model, sgd(model.parameters(), lr=0.01), **options.get(style, {}))
        block = (lambda: run.no_sync(optimizer)) if style == "no_sync" else contextlib.nullcontext
        for step in range(3):
            backward(run, model, step, [0] if style == "single" else [0, 1, 2], block)
            if step != 1 or clear == "zeros":  # otherwise the step is thrown away
                optimizer.step()
            (optimizer if clear == "optimizer" else model).zero_grad(set_to_none=clear != "zeros")
        return model

    like_one_process(train)


def test_each_of_two_models_keeps_its_own_count(like_one_process):
    def train(run):
        models = torch.nn.ModuleList([network(), network()])
        first, second = (run.wrap(model, sgd(model.parameters(), lr=0.01)) for model in models)
        if run.distributed:
            backward(run, models[0], 0, [0])
        backward(run, models[1], 1, [0, 2])
        second.step()
        backward(run, models[0], 0, [2] if run.distributed else [0, 2])
        first.step()
        return models

    like_one_process(train)


def test_the_ranks_values_average_to_the_mean_loss_with_no_optimizer(rank, size):
    losses = [data.sample(r, 5 * r + 1, torch.float64) for r in range(size)]
    own = hvd.weighted_loss(losses[rank].sum(), len(losses[rank]))
    torch.testing.assert_close(hvd.allreduce(own), torch.cat(losses).mean())


def test_looking_at_its_gradient_counts_no_samples_and_two_in_a_later_pass_raise(run):
    model = network()
    run.wrap(model, sgd(model.parameters()), backward_passes_per_step=9)

    def loss():
        return hvd.weighted_loss(run.loss(model, 0), 1)

    (loss() + loss()).backward()
    before = model[0].weight.grad.clone()
    (own,) = torch.autograd.grad(loss(), model[0].weight)
    assert torch.equal(model[0].weight.grad, before)
    torch.testing.assert_close(2 * own, before)
    with pytest.raises(RuntimeError, match="only one weighted_loss"):
        (loss() + loss()).backward()


def test_bad_arguments():
    one = torch.ones(())
    for arguments in (torch.ones(3), 3), (1.0, 1), (one, -1), (one, "3"), (one, torch.ones(2)):
        with pytest.raises(ValueError, match="must be"):
            hvd.weighted_loss(*arguments)


def weighted(run, model, step, parts=(0,)):
    """One loss over those micro-batches."""
    losses = torch.cat([token_losses(run, model, r, p, step) for r in run.ranks for p in parts])
    return hvd.weighted_loss(losses.sum(), len(losses)) if run.distributed else losses.mean()


@pytest.mark.parametrize("clear", ["optimizer", "model", "zeros"])
def test_the_loss_comes_before_zero_grad_and_a_step_is_skipped(like_one_process, clear):
    def train(run):
        model = network()
        run.wrap(model, sgd(model.parameters()))
        optimizer = run.wrap(model, sgd(model.parameters(), lr=0.01))
        for step in range(4):
            loss = weighted(run, model, step)
            (optimizer if clear == "optimizer" else model).zero_grad(set_to_none=clear != "zeros")
            loss.backward()
            if step != 1:
                optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.parametrize("names_inputs", [False, True])
def test_all_forward_passes_come_first(like_one_process, names_inputs):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))
        parts = [[0], [2]] if run.distributed else [[0, 2]]
        for loss in [weighted(run, model, 0, some) for some in parts]:
            loss.backward(inputs=list(model.parameters()) if names_inputs else None)
        optimizer.step()
        return model

    like_one_process(train)


def test_a_generator_accumulates_through_a_critic_that_is_cleared_or_not(like_one_process):
    def train(run):
        generator, critic = network(), network()
        both = torch.nn.Sequential(generator, critic)
        optimizer, of_critic = (run.wrap(model, sgd(model.parameters())) for model in both)
        for step in range(3):
            optimizer.zero_grad()
            for parts in [[0], [2]] if run.distributed else [[0, 2]]:
                if step == 2:
                    of_critic.zero_grad()
                weighted(run, both, step, parts).backward()
            optimizer.step()
        return both

    like_one_process(train)
