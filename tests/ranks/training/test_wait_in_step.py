"""With RONDEL_WAIT=step, as in Horovod, `backward()` waits for nobody."""

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import STEPS, network, sgd

import rondel
import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]

SMALL = {"bucket_bytes": 1000}


@pytest.fixture(autouse=True)
def wait_in_step(restart):
    restart(RONDEL_WAIT="step")


def operations():
    return rondel._runtime.world.current().engine.statistics()["operations"]


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=repr)
def test_buckets_leave_during_backward_and_each_goes_once(like_one_process, op, size):
    def train(run):
        model = network(40)
        rate = 0.1 / size if op == hvd.Sum and run.distributed else 0.1
        optimizer = sgd(model.parameters(), lr=rate, weight_decay=0)
        optimizer = run.wrap(model, optimizer, op=op, **SMALL)
        run.steps(model, optimizer)
        optimizer.zero_grad()
        before = operations()
        run.loss(model, 9).backward()
        if run.distributed:
            buckets = len(optimizer._rondel.strategy.layout.buckets)
            assert buckets > 1
            assert peers.wait_until(lambda: operations() == before + buckets - 1)
        optimizer.step()
        assert not run.distributed or operations() == before + buckets
        return model

    like_one_process(train, shards=[False])


def test_a_rank_skips_backward_and_waits_in_another_call(like_one_process):
    def train(run):
        model = network(40)
        optimizer = run.wrap(model, sgd(model.parameters()), **SMALL)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.backward(run.losses(model, step, absent=[step % 2]))
            if run.distributed:
                hvd.allreduce(torch.ones(1))
            optimizer.step()
        return model

    like_one_process(train)


def test_ranks_run_different_numbers_of_passes(like_one_process):
    def train(run):
        model = network(40)
        optimizer = run.wrap(model, sgd(model.parameters()), **SMALL)
        for step in range(STEPS):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            run.backward(run.losses(model, step))
            run.backward(run.losses(model, 10 + step, absent=[0]))
            optimizer.step()
        return model

    like_one_process(train)


def test_a_pass_that_is_cleared_or_a_layer_that_thaws_before_the_step(like_one_process):
    def train(run):
        model = network(40)
        optimizer = run.wrap(model, sgd(model.parameters()), **SMALL)
        for step in range(STEPS):
            thaws = step % 2 == 1
            model[0].requires_grad_(not thaws)
            run.backward(run.losses(model, 20 + step, absent=[] if thaws else [1]))
            (model if thaws else optimizer).zero_grad()
            model[0].requires_grad_(True)
            run.loss(model, step).backward()
            optimizer.step()
        return model

    like_one_process(train)


def test_horovods_clipping_recipe(like_one_process):
    def train(run):
        model = network(40)
        optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=2, **SMALL)
        for step in range(STEPS):
            optimizer.zero_grad()
            for part in range(2):
                run.loss(model, 2 * step + part).backward()
            if run.distributed:
                optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    like_one_process(train)


def test_gradients_stay_local_until_the_step_and_may_be_scaled(run):
    model = network(40)
    optimizer = run.wrap(model, sgd(model.parameters()), **SMALL)
    loss = run.loss(model, 0)
    own = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    loss.backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(own), rtol=0, atol=0)
    for parameter in model.parameters():
        parameter.grad.mul_(0)
    optimizer.step()
    assert not any(parameter.grad.any() for parameter in model.parameters())
