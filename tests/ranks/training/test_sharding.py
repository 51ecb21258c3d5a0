"""`shard=True`. Every case that uses `like_one_process` runs sharded too; these are the rest."""

import copy
import pickle

import pytest
import torch
from harness import peers
from harness.layouts import FEW, LOOPS
from harness.training import FEATURES, STEPS, OneProcess, network, sgd
from torch import nn, optim

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]

NAMES = "SGD ASGD Rprop RMSprop Adagrad Adadelta Adam AdamW Adamax NAdam RAdam Adafactor"
KINDS = {name: getattr(optim, name) for name in NAMES.split()} | {
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.dim() == 2]),
    "fused": lambda parameters: optim.AdamW(parameters, amsgrad=True, fused=True),
    "foreach": lambda parameters: sgd(parameters, nesterov=True, foreach=True),
}


def assert_alike(actual, expected):
    """Two state dicts of optimizers."""
    assert actual["param_groups"] == expected["param_groups"]
    assert actual.keys() == expected.keys()
    assert list(actual["state"]) == list(expected["state"])
    torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=1e-11)


def pair(run, kind=optim.Adam, steps=range(STEPS), model=None, **options):
    """A sharded model and optimizer, and one process's, after the same steps."""
    model = model or network()
    optimizer = run.wrap(model, kind(model.parameters()), shard=True, **options)
    twin = copy.deepcopy(model)
    plain = kind(twin.parameters())
    run.steps(model, optimizer, steps)
    OneProcess(run.device).steps(twin, plain, steps)
    return model, optimizer, twin, plain


def go_on_alike(run, model, optimizer, twin, plain):
    run.steps(model, optimizer, [7, 8])
    OneProcess(run.device).steps(twin, plain, [7, 8])
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", KINDS)
def test_each_of_torchs_optimizers_has_one_processs_weights_and_state(run, name):
    model, optimizer, twin, plain = pair(run, KINDS[name])
    assert_alike(optimizer.state_dict(), plain.state_dict())
    go_on_alike(run, model, optimizer, twin, plain)
    peers.assert_same_bits(*model.parameters())


@pytest.mark.layouts(*FEW, "openmpi-5-mpi")
@pytest.mark.parametrize("kind", [optim.Adam, optim.Adafactor], ids=["cut", "whole"])
def test_one_huge_table_is_cut_only_for_an_optimizer_that_works_by_element(run, kind, size):
    model = nn.Sequential(nn.Embedding(20_001, 8), nn.Linear(8, 3)).double()
    optimizer = run.wrap(model, kind(model.parameters()), shard=True)
    twin = copy.deepcopy(model)
    for each, its in ((model, optimizer), (twin, kind(twin.parameters()))):
        each(torch.arange(20_001)).square().mean().backward()
        its.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-11)
    state = optimizer.state.get(model[0].weight, {})
    if kind is optim.Adam:
        assert len(state["exp_avg"]) == pytest.approx(20_001 / size, rel=0.02)
    else:
        assert sum(peers.gather(bool(state))) == 1


def test_many_tensors_are_gathered_in_place_by_one_operation(run, counted, size):
    model = nn.Sequential(*(nn.Linear(FEATURES, FEATURES) for _ in range(30))).double()
    model, optimizer, *_ = pair(run, model=model, steps=range(5))
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    run.loss(model, 0).backward()
    with counted() as counts:
        optimizer.step()
    assert counts["operations"] == 1 + 1  # The other one says that no gradient has changed.
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    kept = sum(state["exp_avg"].numel() for state in optimizer.state.values())
    assert kept == pytest.approx(30 * 42 / size, abs=36)


def test_odd_shapes_and_memory_formats(like_one_process):
    def train(run):
        shapes = (), (0, 3), (1, 1), (1, 40, 5), (9, 4, 3, 3)
        values = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        values[-1] = values[-1].contiguous(memory_format=torch.channels_last)
        values += [torch.randn(30, 7).double().T, torch.randn(9, 8).double()[:, ::2]]
        model = nn.ParameterList([*values, torch.randn(50, dtype=torch.complex128)])
        optimizer = run.wrap(model, optim.Adam(model.parameters(), lr=0.1))
        for _ in range(2):
            optimizer.zero_grad()
            run.backward(lambda rank: sum((p - rank).abs().square().sum() for p in model))
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return model

    like_one_process(train)


@pytest.mark.parametrize("how", ["everywhere", "then_broadcast", "before_wrapping", "again"])
def test_a_plain_checkpoint_loads(run, rank, how):
    twin, model = network(), network()
    hvd.broadcast_parameters(twin.state_dict(), 0)
    plain = optim.Adam(twin.parameters(), lr=0.003)
    OneProcess(run.device).steps(twin, plain)
    saved, optimizer = copy.deepcopy(plain.state_dict()), optim.Adam(model.parameters())
    if how == "before_wrapping" and rank == 0:
        optimizer.load_state_dict(saved)
    optimizer = run.wrap(model, optimizer, shard=True)
    if how == "again":
        run.steps(model, optimizer)
    model.load_state_dict(twin.state_dict())
    if how == "everywhere" or (how != "before_wrapping" and rank == 1):
        optimizer.load_state_dict(saved)
    if how != "everywhere":
        hvd.broadcast_optimizer_state(optimizer, 1)
    assert_alike(optimizer.state_dict(), plain.state_dict())
    go_on_alike(run, model, optimizer, twin, plain)


def test_a_broadcast_in_mid_training_keeps_the_state_and_spreads_the_rate(run, rank):
    model, optimizer, twin, plain = pair(run)
    group = optimizer.param_groups[0]
    group["lr"] = plain.param_groups[0]["lr"] = 0.5
    group["lr"] += rank
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert group["lr"] == 0.5
    go_on_alike(run, model, optimizer, twin, plain)


@pytest.mark.parametrize("kind", [optim.Adam, optim.Adagrad])
def test_a_load_on_one_rank_alone_is_refused_before_anything_changes(run, rank, kind):
    model, optimizer, twin, plain = pair(run, kind)
    saved = optimizer.state_dict()
    if kind is optim.Adagrad:  # it has state from the start
        optimizer = hvd.DistributedOptimizer(kind(model.parameters()), shard=True)
        run.optimizers.append(optimizer)
    if rank == 1:
        optimizer.load_state_dict(saved)
    calls = [lambda: run.steps(model, optimizer), optimizer.state_dict]
    if kind is optim.Adam:  # rank 0 has stepped, so it no longer has a whole state to give
        calls.append(lambda: hvd.broadcast_optimizer_state(optimizer, 0))
    for call in calls:
        with pytest.raises(hvd.MismatchError, match=r"only rank 1 loaded.*broadcast_optimizer"):
            call()
    hvd.broadcast_optimizer_state(optimizer, 1)
    go_on_alike(run, model, optimizer, twin, plain)


def test_a_load_between_backward_and_the_step_must_be_on_every_rank_too(run, rank):
    model, optimizer, *_ = pair(run)
    saved = optimizer.state_dict()
    for loads in True, rank == 1:
        optimizer.zero_grad()
        run.loss(model, 0).backward()
        if loads:
            optimizer.load_state_dict(saved)
        if all(peers.gather(loads)):
            optimizer.step()
            peers.assert_same_bits(*model.parameters())
    with pytest.raises(hvd.MismatchError, match=r"rank 1 +state #\w+, loaded after backward"):
        optimizer.step()


@pytest.mark.layouts(LOOPS[0])
def test_state_dict_on_rank_0_alone_tells_every_rank_what_to_do(run, rank):
    model, optimizer, twin, plain = pair(run)
    with pytest.raises(hvd.MismatchError, match=r"state_dict\(\).*every rank must call") as error:
        optimizer.state_dict() if rank == 0 else hvd.barrier()
    assert rank or "call state_dict() on every rank" in str(error.value)
    go_on_alike(run, model, optimizer, twin, plain)


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "wrap_again", "close"])
def test_the_way_back_to_a_whole_optimizer(run, how):
    model, optimizer, twin, plain = pair(run)
    if how == "wrap_again":
        run.wrap(model, optimizer)
    elif how == "close":
        saved = optimizer.state_dict()
        optimizer.close()
        with pytest.raises(RuntimeError, match=r"closed.*state_dict"):
            optimizer.step()
        optimizer.load_state_dict(saved)
        run = OneProcess(run.device)
    else:
        both = model, optimizer
        model, optimizer = (
            copy.deepcopy(both) if how == "deepcopy" else pickle.loads(pickle.dumps(both))
        )
        assert type(optimizer) is optim.Adam
        run = OneProcess(run.device)
    assert len(optimizer.state) == 6
    go_on_alike(run, model, optimizer, twin, plain)


def test_a_state_dict_stays_as_it_was_taken_and_a_lone_load_survives_wrapping_again(run, rank):
    model, optimizer, twin, plain = pair(run)
    saved = optimizer.state_dict()
    run.steps(model, optimizer)
    assert_alike(saved, plain.state_dict())
    if rank == 0:
        model.load_state_dict(twin.state_dict())
        optimizer.load_state_dict(saved)
    go_on_alike(run, model, run.wrap(model, optimizer, shard=True), twin, plain)


def test_a_parameter_that_is_replaced_with_its_state_or_transposed(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, optim.Adam(model.parameters()))
        run.steps(model, optimizer)
        old, model[2].weight = model[2].weight, nn.Parameter(model[2].weight.detach() / 2)
        optimizer.param_groups[0]["params"][2] = model[2].weight
        optimizer.state[model[2].weight] = optimizer.state.pop(old, {})
        run.steps(model, optimizer)
        optimizer.zero_grad()
        optimizer.state.pop(model[0].weight, None)
        model[0].weight.data = model[0].weight.data.T.contiguous()
        run.steps(lambda inputs: model[1:](inputs @ model[0].weight), optimizer)
        return model

    like_one_process(train)


def test_a_parameter_that_is_viewed_in_another_shape(like_one_process):
    def train(run):
        model = nn.ParameterList([torch.randn(5, 12, dtype=torch.float64)])
        optimizer = run.wrap(model, sgd(model.parameters(), momentum=0))
        for shape in (5, 12), (12, 5):
            optimizer.zero_grad()
            model[0].data = model[0].data.view(shape)
            run.backward(lambda rank: (model[0] - rank).square().sum())
            optimizer.step()
        return model

    like_one_process(train)


def test_hooks_see_whole_gradients_before_the_step_and_whole_weights_after(like_one_process):
    def train(run):
        model, average = network(), network().requires_grad_(False)
        optimizer = sgd(model.parameters())

        def halve(*_):
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = parameter.grad / 2

        optimizer.register_step_post_hook(lambda *_: average.load_state_dict(model.state_dict()))
        run.wrap(model, optimizer).register_step_pre_hook(halve)
        run.steps(model, optimizer)
        return average

    like_one_process(train)


def test_ranks_list_their_parameters_in_different_orders(run, rank):
    def backwards(parameters):
        return optim.Adam(list(parameters)[:: -1 if rank % 2 else 1])

    model, optimizer, twin, plain = pair(run, backwards)
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
    go_on_alike(run, model, optimizer, twin, plain)


class Lion(optim.Optimizer):
    """It counts its steps in an attribute and in its groups, and normalizes each tensor."""

    def __init__(self, parameters, together=False):
        super().__init__(parameters, {"lr": 0.01, "count": 0})
        self.count, self.together = 0, together

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                peers = group["params"] if self.together else [p]
                update = p.grad / sum(each.grad.norm() for each in peers)
                self.state[p] = {"history": [*self.state[p].get("history", []), update]}
                p.data = p.data - group["lr"] * sum(self.state[p]["history"]) / (
                    self.count + group["count"]
                )


def test_an_optimizer_of_the_users_own(run):
    model, optimizer, twin, plain = pair(run, Lion)
    assert_alike(optimizer.state_dict(), plain.state_dict())
    go_on_alike(run, model, optimizer, twin, plain)


class Sharpness(optim.SGD):
    def step(self, closure):
        self.param_groups[0]["params"][0].data += 1
        closure()


class Wrapper(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.base = optim.Adam(self.param_groups)


class Clipping(optim.Adagrad):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


class ByLayer(optim.SGD):
    def step(self, closure=None):
        for depth, parameter in enumerate(self.param_groups[0]["params"]):
            parameter.data = parameter.data - 0.9**depth * parameter.grad


class Clearing(optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        self.zero_grad(set_to_none=False)


REFUSED = {
    "gradients of others": Clipping,
    "place in its group": ByLayer,
    "clears the gradients": Clearing,
    "must not share memory": lambda parameters: sgd([p := next(parameters), nn.Parameter(p.T)]),
    "one vector": optim.LBFGS,
    "depends on the gradients of others": lambda parameters: Lion(parameters, together=True),
    "before it calls the closure": Sharpness,
    "another optimizer, its base": Wrapper,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_sharded_says_why_and_is_left_as_it_was(run, reason):
    model = network()
    optimizer, weights = REFUSED[reason](model.parameters()), copy.deepcopy(model.state_dict())
    seed = torch.get_rng_state()
    with pytest.raises(ValueError, match=f"shard=True.*{reason}"):
        run.wrap(model, optimizer, shard=True)
    assert not hasattr(optimizer, "synchronize")
    assert torch.equal(torch.get_rng_state(), seed)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_join_and_adasum_are_refused(run):
    model, optimizer, *_ = pair(run)
    with pytest.raises(hvd.RondelError, match=r"join\(\) cannot.*shard=True.*same number of steps"):
        hvd.join()
    optimizer.close()
    hvd.join()
    with pytest.raises(ValueError, match=r"Adasum.*shard=True"):
        run.wrap(model, sgd(model.parameters()), op=hvd.Adasum, shard=True)


def test_in_a_process_set(run, rank, size, added):
    members = added(range(size - 2, size))
    model = network()
    optimizer = run.wrap(model, optim.Adam(model.parameters()), shard=True, process_set=members)
    twin = copy.deepcopy(model)
    plain = optim.Adam(twin.parameters())
    run.steps(model, optimizer)
    OneProcess(run.device).steps(twin, plain, ranks=members.ranks if members.included() else [rank])
    assert_alike(optimizer.state_dict(), plain.state_dict())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-11)
