"""An ordinary loop ends with the weights that one process gets on the whole batch."""

import copy

import pytest
import torch
from harness import peers
from harness.layouts import FEW
from harness.training import FEATURES, STEPS, WHOLE, OneProcess, network, sgd
from torch import nn

import rondel.torch as hvd
from rondel._settings import ALGORITHMS

pytestmark = pytest.mark.layouts(*FEW)

OPTIMIZERS = {
    "sgd": sgd,
    "nesterov": lambda parameters: sgd(parameters, nesterov=True, foreach=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    "fused_adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, fused=True),
}


@pytest.mark.parametrize("bucket_bytes", [None, 1, 1000])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers(like_one_process, kind, bucket_bytes):
    def train(run):
        model = network()
        optimizer = run.wrap(model, OPTIMIZERS[kind](model.parameters()), bucket_bytes=bucket_bytes)
        run.steps(model, optimizer)
        return model

    like_one_process(train)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_large_and_small_gradients_by_each_algorithm(like_one_process, algorithm, counted, layout):
    def train(run):
        model = network(width=301)
        optimizer = run.wrap(model, sgd(model.parameters(), lr=0.01), algorithm=algorithm)
        run.steps(model, optimizer)
        return model

    with counted() as counts:
        like_one_process(train, shards=WHOLE)
    has_vendor = layout.has_mpi or layout.transport == "nccl"
    if layout.ranks > 1 and algorithm != "auto":
        assert counts[algorithm if has_vendor or algorithm != "vendor" else "ring"] >= STEPS


def test_a_horovod_script(like_one_process):
    def train(run):
        model = network()
        optimizer = sgd(model.parameters())
        if run.distributed:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
            hvd.broadcast_parameters(model.state_dict(), root_rank=0)
            hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        run.steps(model, optimizer)
        return model

    like_one_process(train)


def test_parameters_need_no_names(like_one_process):
    def train(run):
        torch.manual_seed(0)
        model = network()
        optimizer = sgd(model.parameters())
        run.steps(model, hvd.DistributedOptimizer(optimizer) if run.distributed else optimizer)
        return model

    like_one_process(train)


def test_the_wrapped_optimizer_is_the_users_own(run):
    model = network()
    plain = torch.optim.Adam(model.parameters())
    groups, state = plain.param_groups, plain.state
    optimizer = run.wrap(model, plain)
    assert optimizer is plain
    assert isinstance(optimizer, torch.optim.Adam)
    assert type(optimizer).__name__ == "Adam"
    assert optimizer.param_groups is groups
    assert optimizer.state is state
    assert optimizer.state_dict() == torch.optim.Adam(model.parameters()).state_dict()


def test_a_group_that_was_kept_before_wrapping_still_sets_the_rate(like_one_process):
    def train(run):
        model = network()
        optimizer = sgd(model.parameters())
        (group,) = optimizer.param_groups
        run.wrap(model, optimizer)
        group["lr"] = 0.03
        run.steps(model, optimizer)
        return model

    like_one_process(train)


def test_gradients_are_averaged_when_backward_returns(run, device):
    model = network()
    run.wrap(model, sgd(model.parameters()), bucket_bytes=1000)
    twin = copy.deepcopy(model)
    run.loss(model, 0).backward()
    OneProcess(device).loss(twin, 0).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(gradients, [p.grad for p in twin.parameters()], rtol=0, atol=1e-13)
    peers.assert_same_bits(*gradients)


def test_a_gradient_that_the_user_keeps_is_not_overwritten(run):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    run.steps(model, optimizer)
    kept = [parameter.grad for parameter in model.parameters()]
    copies = copy.deepcopy(kept)
    run.steps(model, optimizer)
    torch.testing.assert_close(kept, copies, rtol=0, atol=0)


def test_a_second_run_gives_the_same_bits(run):
    def weights():
        torch.manual_seed(0)
        model = network(width=101, dtype=torch.float32)
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=4000)
        run.steps(model, optimizer, dtype=torch.float32)
        return peers.fingerprint(*model.parameters())

    assert weights() == weights()


@pytest.mark.parametrize("made", ["before", "after"])
def test_a_scheduler_made_before_or_after_wrapping(like_one_process, made):
    def train(run):
        model = network()
        optimizer = sgd(model.parameters())
        if made == "after":
            optimizer = run.wrap(model, optimizer)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=10)
        if made == "before":
            optimizer = run.wrap(model, optimizer)
        for step in range(STEPS):
            # Without a backward pass on rank 0, it is step() that has to reduce.
            optimizer.zero_grad()
            run.backward(run.losses(model, step, absent=[0] if step == 2 else []))
            optimizer.step()
            scheduler.step()
        return model

    like_one_process(train)


CLEARINGS = {
    "optimizer_to_zero": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "model_to_none": lambda model, optimizer: model.zero_grad(),
    "model_to_zero": lambda model, optimizer: model.zero_grad(set_to_none=False),
    "never": lambda model, optimizer: None,
}


@pytest.mark.parametrize("how", CLEARINGS)
def test_ways_to_clear_gradients(like_one_process, how):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=1000)
        for step in range(STEPS):
            run.loss(model, step).backward()
            optimizer.step()
            CLEARINGS[how](model, optimizer)
        return model

    like_one_process(train)


def test_every_rank_drops_a_step(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(STEPS):
            run.loss(model, step).backward()
            if step != 1:
                optimizer.step()
            optimizer.zero_grad()
        return model

    like_one_process(train)


def test_a_closure(like_one_process):
    losses = {}

    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))

        def closure():
            optimizer.zero_grad()
            loss = run.loss(model, 0)
            loss.backward()
            return loss

        losses[run.distributed] = [optimizer.step(closure), optimizer.step(closure=closure)]
        return model

    like_one_process(train)
    torch.testing.assert_close(losses[True], losses[False], rtol=0, atol=1e-12)


def test_lbfgs_with_a_line_search(like_one_process):
    def train(run):
        model = network()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = run.wrap(model, optimizer)

        def closure():
            optimizer.zero_grad()
            loss = run.loss(model, 0)
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)
        return model

    like_one_process(train, tolerance=1e-9, shards=[False])


def test_a_gan(like_one_process):
    def train(run):
        generator, critic = network(), network()  # Their layers have the same names.
        improve_generator = run.wrap(generator, sgd(generator.parameters()), bucket_bytes=1000)
        improve_critic = run.wrap(critic, sgd(critic.parameters()), bucket_bytes=1000)
        for step in range(STEPS):
            noise, real = run.batch(step)
            fake = generator(noise)
            improve_critic.zero_grad()
            nn.functional.softplus(-critic(real)).mean().backward()
            nn.functional.softplus(critic(fake.detach())).mean().backward()
            improve_critic.step()
            improve_generator.zero_grad()
            nn.functional.softplus(-critic(fake)).mean().backward()  # This reaches both models.
            improve_generator.step()
        return nn.ModuleList([generator, critic])

    like_one_process(train)


def test_a_gradient_penalty(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(STEPS):
            inputs = run.batch(step)[0].requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            optimizer.zero_grad()
            (run.loss(model, step) + slope.square().mean()).backward()
            optimizer.step()
        return model

    like_one_process(train)


def test_collectives_between_backward_and_step(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=1000)
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = run.loss(model, step)
            handle = hvd.allreduce_async(loss.detach(), name="loss") if run.distributed else None
            loss.backward()
            mean = hvd.synchronize(handle) if run.distributed else loss.detach()
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + mean.item())
            optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.several_ranks
def test_a_forward_pass_sends_nothing(run, counted):
    model = network()
    run.steps(model, run.wrap(model, sgd(model.parameters())))
    with counted() as counts:
        model(torch.ones(3, FEATURES, dtype=torch.float64))
    assert not any(counts.values())
