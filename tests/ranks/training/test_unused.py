"""Parameters, or whole backward passes, that some ranks leave out."""

import pytest
import torch
from harness.layouts import FEW
from harness.training import FEATURES, STEPS, network, sgd
from torch import nn

import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)

BUCKETS = pytest.mark.parametrize("bucket_bytes", [None, 1], ids=["one_bucket", "many_buckets"])

# The branches that a rank takes at a step, in order.
ROUTES = {
    "one_rank_skips_one": lambda rank, step: [0, 2] if rank == 0 else [0, 1, 2],
    "each_rank_its_own": lambda rank, step: [rank % 3],
    "changing_by_step": lambda rank, step: [(rank + step) % 3],
    "all_skip_at_times": lambda rank, step: [0, 1] if step % 2 else [1, 2],
    "in_another_order": lambda rank, step: [(rank + index) % 3 for index in range(3)],
}


def branches():
    return nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(3)).double()


@BUCKETS
@pytest.mark.parametrize("set_to_none", [True, False], ids=["to_none", "to_zero"])
@pytest.mark.parametrize("route", ROUTES)
def test_branches(like_one_process, route, set_to_none, bucket_bytes):
    def train(run):
        model = branches()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=bucket_bytes)
        for step in range(STEPS):

            def loss_of(rank, step=step):
                path = nn.Sequential(*(model[index] for index in ROUTES[route](rank, step)))
                return run.loss(path, step, ranks=[rank])

            optimizer.zero_grad(set_to_none)
            run.backward(loss_of)
            optimizer.step()
        return model

    like_one_process(train)


@BUCKETS
def test_a_layer_that_nobody_uses_does_not_move(run, bucket_bytes):
    model = branches()
    optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=bucket_bytes)
    before = [layer.weight.clone() for layer in model]
    run.steps(nn.Sequential(model[0], model[2]), optimizer)
    assert [layer.weight.grad is None for layer in model] == [False, True, False]
    still = [torch.equal(layer.weight, old) for layer, old in zip(model, before, strict=True)]
    assert still == [False, True, False]
    assert model[1].weight not in optimizer.state


@BUCKETS
@pytest.mark.parametrize("clip", [False, True], ids=["plain", "clipped"])
@pytest.mark.parametrize("who", ["first", "last", "all"])
def test_a_rank_skips_backward(like_one_process, who, clip, bucket_bytes, size):
    absent = {"first": [0], "last": [size - 1], "all": range(size)}[who]

    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=bucket_bytes)
        for step in range(STEPS + 1):
            optimizer.zero_grad()
            run.backward(run.losses(model, step, absent if step % 3 == 0 else ()))
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.several_ranks
@pytest.mark.layouts("mpich-h1h1h2-auto")
def test_an_extra_pass_on_one_rank_never_pairs_with_the_next_step(run, restart, rank):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    run.steps(model, optimizer)
    with pytest.raises(hvd.MismatchError):
        if rank == 0:
            run.loss(model, 10).backward()
        run.steps(model, optimizer)


@pytest.mark.several_ranks
@pytest.mark.layouts("openmpi-2-shm")
def test_skipping_backward_and_waiting_elsewhere_names_the_remedy(run, restart, rank):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    run.steps(model, optimizer)
    with pytest.raises(hvd.MismatchError, match=r"no_sync\(\)"):
        if rank != 0:
            run.loss(model, 10).backward()
        hvd.allreduce(torch.ones(1), name="metric")


@pytest.mark.several_ranks
@pytest.mark.layouts("openmpi-2-shm")
def test_a_rank_that_runs_out_of_batches_and_does_not_join_is_named(run, restart, rank):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    run.steps(model, optimizer, range(5))
    if rank != 0:
        with pytest.raises(hvd.PeerError, match=r"(?s)^rank 0 .*gradients.*\.py:\d+.*join\(\)"):
            run.steps(model, optimizer, [5])
    hvd.shutdown()
