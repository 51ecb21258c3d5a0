"""Replicas that differ get a warning that names the first difference."""

import contextlib
import re
import warnings

import pytest
import torch
from harness.layouts import LOOPS
from harness.training import network, sgd

import rondel.torch as hvd
from rondel.torch._strategy import drift

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]


@contextlib.contextmanager
def one_warning(pattern, run, model, optimizer):
    """On a GPU it comes with a later step, once the checksums have arrived."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
        for _ in range(3):
            hvd.allreduce(torch.ones(1)).tolist()
            run.steps(model, optimizer, [0])
    assert [bool(re.search(pattern, str(w.message))) for w in caught] == [True], caught


def test_a_forgotten_broadcast(run, rank):
    torch.manual_seed(0)
    model = network()
    model[2].bias.data += rank
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    pattern = r"2\.bias differs between ranks, at step 1 .*broadcast_parameters"
    with contextlib.closing(optimizer), one_warning(pattern, run, model, optimizer):
        run.steps(model, optimizer)


def test_one_bit_of_a_frozen_weight_that_changes_late(run, rank):
    model = network(dtype=torch.float32)
    model.double()[0].requires_grad_(False)
    optimizer = run.wrap(model, sgd(model[2:].parameters()))
    with one_warning(r"0\.weight differs between ranks, at step 101 ", run, model, optimizer):
        run.steps(model, optimizer, range(70))
        model[0].weight.data.view(torch.int64)[3, 2] ^= rank == 1
        run.steps(model, optimizer, range(31))


def test_a_rate_that_follows_each_ranks_own_loss(run, rank):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    with one_warning(r"learning rate of group 0 .* at step 11 .*allreduce", run, model, optimizer):
        for step in range(11):
            run.steps(model, optimizer, [step])
            plateau.step(100 - step + 5 * ((step, rank) == (9, 1)))


def test_the_checksum_sees_a_change_of_every_sign_or_exponent():
    weights = torch.rand(512, 4)
    variants = weights, -weights, weights / 2, torch.ones(512), torch.zeros(512)
    assert len({int(drift._checksums([tensor])) for tensor in variants}) == len(variants)
