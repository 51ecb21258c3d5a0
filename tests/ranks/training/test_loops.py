"""Loops in which some gradient could pass unreduced, and split the replicas in silence."""

import pytest
import torch
from harness import peers
from harness.layouts import FEW
from harness.training import FEATURES, STEPS, network, sgd
from torch import nn
from torch.nn.utils import clip_grad_norm_

import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)


@pytest.mark.parametrize("unscale", [False, True], ids=["plain", "clipped"])
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_an_overflow_in_a_step_with_fewer_passes(like_one_process, fused, unscale, size, device):
    def train(run):
        model = network(dtype=torch.float32)
        optimizer = sgd(model.parameters(), fused=fused)
        run.wrap(model, optimizer, backward_passes_per_step=2)
        scaler = torch.amp.GradScaler(device.type, init_scale=1024)
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = run.loss(model, step, dtype=torch.float32)
            scaler.scale(loss * (1e38 if step == 1 and size - 1 in run.ranks else 1)).backward()
            if unscale:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        return model

    like_one_process(train, tolerance=1e-6)


def test_clipping_over_parameters_that_no_optimizer_has(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model[4].parameters()))
        for step in range(STEPS):
            model.zero_grad()
            run.loss(model, step).backward()
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.parametrize(
    "route",
    [
        lambda rank, step: [0, 1] if rank == 0 else [1],
        lambda rank, step: [0] if (rank, step) == (1, 2) else [0, 1],
        lambda rank, step: [(rank + step) % 2],
    ],
    ids=["from_the_start", "once", "each_its_own"],
)
def test_a_pass_that_misses_one_optimizer_on_some_ranks(like_one_process, route):
    def train(run):
        model = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(2)).double()
        optimizers = [run.wrap(model, sgd(head.parameters())) for head in model]
        for step in range(STEPS):
            model.zero_grad()

            def loss_of(rank, step=step):
                return sum(run.loss(model[i], step, ranks=[rank]) for i in route(rank, step))

            run.backward(loss_of)
            clip_grad_norm_(model.parameters(), 0.05)
            for optimizer in optimizers:
                optimizer.step()
        return model

    like_one_process(train)


def test_gradients_that_are_assigned_after_a_pass(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(STEPS):
            run.loss(model, 100 + step).backward()
            model.zero_grad()
            gradients = torch.autograd.grad(run.loss(model, step), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
        return model

    like_one_process(train)


def test_a_learning_rate_that_is_a_tensor(like_one_process):
    def train(run):
        model, rate = network(), torch.tensor(0.1, dtype=torch.float64)
        optimizer = run.wrap(model, torch.optim.Adam(model.parameters(), lr=rate, foreach=False))
        for step in range(STEPS):
            run.steps(model, optimizer, [step])
            rate.mul_(0.5)
        return model

    like_one_process(train)


def test_an_optimizer_that_runs_backward_itself(like_one_process):
    class Descent(torch.optim.Optimizer):
        def step(self, closure):
            self.zero_grad()
            closure().backward()
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.1 * parameter.grad

    def train(run):
        model = network()
        optimizer = run.wrap(model, Descent(model.parameters(), {}))
        for step in range(STEPS):
            optimizer.step(lambda step=step: run.loss(model, step))
        return model

    like_one_process(train, shards=[False])


def test_a_scale_factor_that_is_a_tensor(api):
    factor = torch.zeros(())
    for value in (1, 2, 3):
        ones = api.array(torch.ones(hvd.size()))
        assert api.allreduce(ones, postscale_factor=factor.fill_(value))[0] == value
        assert api.reducescatter(ones, prescale_factor=factor)[0] == value


def test_a_wrapper_whose_steps_cannot_be_seen_is_refused():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            self.param_groups, self.state, self.defaults = inner.param_groups, {}, {}

        def step(self):
            pass

    wrapper = Lookahead(sgd(network().parameters()))
    with pytest.raises(TypeError, match=r"Lookahead .* pass that one to Rondel"):
        hvd.DistributedOptimizer(wrapper)
    assert type(wrapper) is Lookahead


@pytest.mark.several_ranks
def test_a_users_compressor_never_sees_a_reduced_gradient(run):
    class Signs(hvd.Compression.none):
        @staticmethod
        def compress(tensor):
            return tensor.sign(), None

    model = network()
    run.wrap(model, sgd(model.parameters()), compression=Signs)
    run.loss(model, 0).backward()
    with pytest.raises(RuntimeError, match="backward_passes_per_step"):
        run.loss(model, 1).backward()


@pytest.mark.several_ranks
def test_two_optimizers_go_on_after_a_mismatch(run, rank):
    models = network(), network()
    optimizers = [run.wrap(model, sgd(model.parameters())) for model in models]
    models[0][0].bias.requires_grad_(rank != 0)
    with pytest.raises(hvd.MismatchError):
        sum(run.loss(model, 0) for model in models).backward()
    peers.assert_same_bits(*(parameter.grad for parameter in models[1].parameters()))
    run.steps(models[1], optimizers[1])
    peers.assert_same_bits(*models[1].parameters())
