"""Weights, buffers and optimizer state go from the root to every rank."""

import copy

import pytest
import torch
from harness import data
from harness.layouts import FEW
from harness.training import FEATURES, OneProcess, network, sgd
from torch import nn

import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)


def model_of(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Conv2d(3, 90, 3), nn.BatchNorm2d(90), nn.Linear(2, 3).bfloat16())
    model.register_buffer("mask", torch.rand(7) < 0.5)
    for _ in range(rank + 1):
        model[:2](torch.randn(2, 3, 4, 4))
    return model.to(memory_format=torch.channels_last) if rank % 2 else model


def assert_same_state(actual, expected):
    __tracebackhide__ = True
    if torch.is_tensor(expected):
        data.assert_equal(actual, expected)
        assert actual.device == expected.device
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_state(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same_state(*pair)
    else:
        assert (type(actual), actual) == (type(expected), expected)


def test_a_state_dict_with_buffers(rank, size):
    for root in 0, size - 1:
        model = model_of(rank)
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        hvd.broadcast_parameters(model.state_dict(), root)
        assert_same_state(model.state_dict(), model_of(root).state_dict())
        assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


FORMS = {
    "generator": lambda model: model.parameters(),
    "list": lambda model: list(model.parameters()),
    "named_generator": lambda model: model.named_parameters(),
    "named_list": lambda model: list(model.named_parameters()),
    "dict": lambda model: dict(model.named_parameters()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_parameters(form, rank, size):
    model = model_of(rank)
    hvd.broadcast_parameters(FORMS[form](model), root_rank=size - 1)
    assert_same_state(list(model.parameters()), list(model_of(size - 1).parameters()))
    assert_same_state(list(model.buffers()), list(model_of(rank).buffers()))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_dict_is_matched_by_name(rank):
    values = {"a": torch.tensor([1 + rank]), "b": torch.tensor([100 + rank])}
    hvd.broadcast_parameters(dict(sorted(values.items(), reverse=rank % 2 == 1)), 0)
    assert (values["a"].item(), values["b"].item()) == (1, 100)


@pytest.mark.several_ranks
def test_parameters_of_equal_size_and_different_shape(rank):
    parameters = {"same": torch.ones(3), "turned": torch.ones((2, 3) if rank else (3, 2))}
    with pytest.raises(hvd.MismatchError, match="turned"):
        hvd.broadcast_parameters(parameters, 0)


OPTIMIZERS = {
    "sgd": sgd,
    "adam": lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
    "tensor_rate": lambda parameters: torch.optim.AdamW(parameters, lr=torch.tensor(0.01)),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, max_iter=3),
}


def trained(kind, steps, seed):
    torch.manual_seed(seed)
    model = network()
    optimizer = OPTIMIZERS[kind](model.parameters())
    inputs = torch.randn(4, FEATURES, dtype=torch.float64)

    def closure():
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        optimizer.param_groups[0]["lr"] *= 0.5
    return model, optimizer


@pytest.mark.parametrize(
    ("root_steps", "other_steps"),
    [(2, 0), (2, 1), (0, 1), (0, 0)],
    ids=["only_root_has_state", "all_have_state", "only_others_have_state", "none_has_state"],
)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizer_state(kind, root_steps, other_steps, rank, size):
    root = size - 1
    model, optimizer = trained(kind, root_steps if rank == root else other_steps, seed=rank)
    weights = copy.deepcopy(model.state_dict())
    hvd.broadcast_optimizer_state(optimizer, root)
    assert_same_state(optimizer.state_dict(), trained(kind, root_steps, seed=root)[1].state_dict())
    assert_same_state(model.state_dict(), weights)


def test_an_optimizer_that_is_not_wrapped_is_asked_for_its_own_state_dict(rank):
    optimizer = sgd(network().parameters())
    plain, loaded = optimizer.state_dict, []
    optimizer.state_dict = lambda: plain() | {"count": 10 + rank}
    optimizer.register_load_state_dict_pre_hook(lambda _, state: loaded.append(state["count"]))
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert loaded == [10] * (rank > 0)


def test_the_class_of_a_wrapped_optimizer_makes_a_plain_one(run):
    model = network()
    wrapped = run.wrap(model, sgd(model.parameters()))
    assert type(type(wrapped)(network().parameters(), lr=1)) is torch.optim.SGD


def test_distribute_sends_weights_buffers_and_state(run, rank):
    model = model_of(rank)
    optimizer = run.wrap(model, sgd(model.parameters(), lr=0.1 + rank))
    assert_same_state(model.state_dict(), model_of(0).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("loaded", ["before", "after"])
def test_rank_0_loads_a_checkpoint_before_or_after_wrapping(like_one_process, loaded, device):
    torch.manual_seed(7)
    saved_model = network()
    saved_optimizer = torch.optim.AdamW(saved_model.parameters(), lr=0.003)
    OneProcess(device).steps(saved_model, saved_optimizer)

    def train(run):
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        if loaded == "after":
            run.wrap(model, optimizer)
        if 0 in run.ranks:
            model.load_state_dict(saved_model.state_dict())
            optimizer.load_state_dict(copy.deepcopy(saved_optimizer.state_dict()))
        if loaded == "before":
            run.wrap(model, optimizer)
        elif run.distributed:
            hvd.broadcast_parameters(model.state_dict(), 0)
            hvd.broadcast_optimizer_state(optimizer, 0)
        run.steps(model, optimizer)
        return model

    like_one_process(train)
