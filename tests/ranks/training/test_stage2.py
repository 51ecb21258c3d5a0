"""At stage 2, `.grad` holds one rank's rows. Whatever is done with it is right, or raises."""

import copy
import gc
import re
import weakref

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import FEATURES, STEPS, OneProcess, network, sgd
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.utils.checkpoint import checkpoint

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]
STAGE_2 = [2]


def after_backward(run, **options):
    torch.manual_seed(0)
    model = network().to(run.device)
    optimizer = run.wrap(model, sgd(model.parameters()), shard=2, **options)
    run.loss(model, 0).backward()
    return model, optimizer


READS = {
    "norm": lambda g: g.norm(),
    "norm_of_data": lambda g: g.data.norm(3),
    "largest": lambda g: torch.linalg.vector_norm(g.detach(), torch.inf),
    "squares": lambda g: (g**2).sum(),
    "mean": lambda g: g.abs().mean(),
    "extremes": lambda g: torch.stack([g.max(), g.min()]),
    "finite": lambda g: torch.stack([g.isfinite().all(), g.isnan().any()]),
    "extremes_of_flags": lambda g: torch.stack([g.isnan().max(), g.isfinite().min()]),
    "extremes_of_integers": lambda g: torch.stack([(g.sign().int() - 5).max(), g.long().min()]),
    "extremes_with_nan": lambda g: torch.stack(
        [g.log().max(), g.log().min(), g.log().norm(torch.inf)]
    ).isnan(),
    "wide_norms": lambda g: torch._foreach_norm([g.float()], 1, dtype=torch.float64)[0],
    "count": lambda g: (g > 0).sum(),
    "total_norm": lambda g: get_total_norm([g, g.float().double()], 1),
    "whole": lambda g: g.full_tensor() if hasattr(g, "full_tensor") else g,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_totals_are_those_of_the_whole_gradient(run, read):
    own, expected = (
        [read(parameter.grad) for parameter in after_backward(each)[0].parameters()]
        for each in (run, OneProcess(run.device))
    )
    torch.testing.assert_close(own, expected, rtol=0, atol=1e-11)
    peers.assert_same_bits(*own)


REFUSED = {
    "flatten": lambda p: p.grad.flatten(),
    "index": lambda p: p.grad[0],
    "rows": lambda p: p.grad.norm(dim=1),
    "sum_of_rows": lambda p: p.grad.sum(0),
    "numpy": lambda p: p.grad.numpy(),
    "list": lambda p: p.grad.tolist(),
    "deepcopy": lambda p: copy.deepcopy(p.grad),
    "update": lambda p: p.data.add_(p.grad),
    "copy": lambda p: torch.empty_like(p).copy_(p.grad),
    "another_optimizer": lambda p: sgd([p]).step(),
    "allreduce": lambda p: hvd.allreduce(p.grad),
    "allreduce_in_place": lambda p: hvd.allreduce_(p.grad),
}


@pytest.mark.parametrize("use", REFUSED.values(), ids=REFUSED)
def test_code_that_needs_the_whole_gradient_is_told_the_remedy(run, use):
    model, _ = after_backward(run)
    before = model[2].weight.clone()
    with pytest.raises(RuntimeError, match=r"part of the gradient of 2\.weight.*full_tensor\(\)"):
        use(model[2].weight)
    assert model[2].weight.equal(before)
    assert repr(model[2].weight.grad).startswith("ShardedGrad(size=[16, 16]")


def assign(parameter):
    parameter.grad = parameter.grad * 0.5 + 0.01 * parameter.detach()


def assign_data(parameter):
    parameter.grad.data = parameter.grad.data / parameter.grad.norm()


def replace(parameter):
    parameter.grad = torch.ones_like(parameter)


EDITS = {
    "mask": lambda p: p.grad.mul_(p.detach() > 0),
    "masked_fill": lambda p: p.grad.masked_fill_(p.detach() > 0, 0.1),
    "column": lambda p: p.grad.add_(torch.arange(p.shape[-1], device=p.device)),
    "clamp": lambda p: clip_grad_value_(p, 0.01),
    "foreach": lambda p: torch._foreach_div_([p.grad], 3),
    "assign": assign,
    "assign_data": assign_data,
    "replace": replace,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_change_that_all_ranks_make(like_one_process, edit):
    def train(run):
        model = network().to(run.device)
        optimizer = run.wrap(model, sgd(model.parameters(), lr=0.01), bucket_bytes=500)
        for step in range(STEPS):
            optimizer.zero_grad(set_to_none=step != 2)
            run.loss(model, step).backward()
            for parameter in model[2:].parameters():
                edit(parameter)
            if step % 2:
                run.loss(model, 10 + step).backward()
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model

    like_one_process(train, shards=STAGE_2)


OWN_CHANGES = {
    "factor": lambda g, rank: g.mul_(rank + 1),
    "term": lambda g, rank: g.data.add_(torch.full(g.shape, rank, device=g.device)),
    "foreach": lambda g, rank: torch._foreach_add_(
        [g], [torch.full(g.shape, rank, device=g.device)]
    ),
    "one_clamps": lambda g, rank: rank and g.clamp_(-0.01, 0.01),
    "one_zeroes": lambda g, rank: rank and g.zero_(),
}


@pytest.mark.parametrize("change", OWN_CHANGES.values(), ids=OWN_CHANGES)
@pytest.mark.parametrize("then", ["step", "backward"])
def test_a_change_that_differs_between_ranks_is_refused(run, rank, change, then):
    model, optimizer = after_backward(run)
    before = copy.deepcopy(model.state_dict())
    change(model[2].weight.grad, rank)
    with pytest.raises(hvd.MismatchError, match="in different ways"):
        optimizer.step() if then == "step" else run.loss(model, 1).backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_clipping_on_one_rank_is_refused(run, rank):
    model, optimizer = after_backward(run)
    with pytest.raises(hvd.MismatchError, match="in different ways"):
        if rank == 0:
            clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()


@pytest.mark.parametrize("order", [1, 2, torch.inf])
@pytest.mark.parametrize("others", [None, "plain", "sharded"])
def test_clipping_with_parameters_of_another_optimizer(like_one_process, order, others):
    def train(run):
        model = network().to(run.device)
        optimizers = [run.wrap(model, sgd(model[:3].parameters()))]
        if others is not None:
            optimizers.append(sgd(model[3:].parameters()))
        if others == "sharded":
            run.wrap(model, optimizers[1])
        for step in range(STEPS):
            model.zero_grad()
            run.loss(model, step).backward()
            clip_grad_norm_(model.parameters(), 0.05, order)
            for optimizer in optimizers:
                optimizer.step()
        return model

    like_one_process(train, shards=[1, 2])


def test_a_gradient_that_the_program_keeps_is_not_overwritten(run):
    model, optimizer = after_backward(run)
    kept = model[0].weight.grad, model[2].weight.grad.detach()
    expected = [gradient.full_tensor() for gradient in kept]
    run.steps(model, optimizer)
    assert all(map(torch.equal, [gradient.full_tensor() for gradient in kept], expected))
    address = model[0].weight.grad.shard.rows.data_ptr()
    run.steps(model, optimizer)
    assert model[0].weight.grad.shard.rows.data_ptr() == address


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("has_unused", [False, True])
def test_few_whole_gradients_exist_at_a_time(run, passes, has_unused):
    layers = nn.Sequential(*(nn.Linear(FEATURES, FEATURES, bias=False) for _ in range(30)))
    model = nn.ModuleList([layers, nn.Linear(2, 2) if has_unused else nn.Identity()])
    model = model.double().to(run.device)
    options = {"bucket_bytes": layers[0].weight.nbytes, "backward_passes_per_step": passes}
    optimizer, counts = run.wrap(model, sgd(model.parameters()), shard=2, **options), []

    def count(_):
        assert len([layer.weight.grad for layer in layers]) == 30  # Now Python knows them all.
        sizes = [g.shape for g in gc.get_objects() if type(g) is torch.Tensor and g._base is None]
        counts.append(sizes.count(layers[0].weight.shape))

    def count_at_the_end(module, inputs, output):
        output.register_hook(count)

    for step in range(2):
        optimizer.zero_grad()
        with layers[0].register_forward_hook(count_at_the_end):
            for index in range(passes):
                run.loss(layers, 10 * step + index).backward()
                count(None)
        optimizer.step()
    assert max(during - after for during, after in zip(counts[::2], counts[1::2], strict=True)) <= 3
    assert all(type(layer.weight.grad) is not torch.Tensor for layer in layers)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradients_that_come_in_any_order_and_twice(like_one_process, use_reentrant):
    def train(run):
        layers = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(8)).double()
        optimizer = run.wrap(layers.to(run.device), sgd(layers.parameters()), bucket_bytes=1)

        def loss(rank, step):
            values = run.batch(step, [rank])[0].requires_grad_()
            for index in [7, 1, 7, 0, 5, 2, 6, 3][:: 1 if (rank + step) % 2 else -1][rank % 3 :]:
                values = checkpoint(layers[index], values, use_reentrant=use_reentrant).tanh()
            return values.square().mean()

        for step in range(STEPS):
            optimizer.zero_grad()
            for index in range(2):
                run.backward(lambda rank, number=2 * step + index: loss(rank, number))
            optimizer.step()
        return layers

    like_one_process(train, shards=STAGE_2)


def test_large_tensors_in_chunks_and_in_channels_last(like_one_process):
    def train(run):
        layers = [
            nn.Conv2d(FEATURES, 160, 1),
            *(nn.Conv2d(160, 160, 3, padding=1) for _ in range(8)),
        ]
        model = nn.Sequential(*layers, nn.Conv2d(160, FEATURES, 1)).double().to(run.device)
        model.to(memory_format=torch.channels_last)
        groups = [{"params": list(model[i::2].parameters()), "lr": 0.01 / (i + 1)} for i in (0, 1)]
        optimizer = run.wrap(model, torch.optim.AdamW(groups, eps=1e-3))
        run.steps(model, optimizer, range(3), shape=(FEATURES, 1, 2))
        return model

    like_one_process(train, shards=[1, 2])


def test_a_second_derivative_through_grad_is_refused(run):
    model, _ = after_backward(run)
    model.zero_grad()
    refusal = pytest.raises(RuntimeError, match=r"create_graph=True.*autograd\.grad")
    with refusal, pytest.warns(UserWarning, match="reference cycle"):
        torch.set_warn_always(True)
        try:
            run.loss(model, 1).backward(create_graph=True)
        finally:
            torch.set_warn_always(False)


def test_the_model_can_be_cast_and_the_optimizer_closed(run):
    model, optimizer = after_backward(run)
    expected = model[2].weight.grad.full_tensor().float()
    optimizer.step()
    model.float()
    assert model[2].weight.grad.full_tensor().equal(expected)
    rows = weakref.ref(model[2].weight.grad.shard.rows)
    optimizer.close()
    assert all(parameter.grad is None for parameter in model.parameters()) and rows() is None


@pytest.mark.layouts("mpich-h1h1h2-auto", "openmpi-h1h2h1h2-auto")
@pytest.mark.parametrize("shard", [1, 2])
def test_sharding_within_hosts(like_one_process, run, shard, size):
    if not hvd.is_homogeneous():
        with pytest.raises(ValueError, match="equally many ranks on every host"):
            after_backward(run, shard_within_hosts=True)
        return
    states = []

    def train(run):
        model = network(100)
        optimizer = run.wrap(model, sgd(model.parameters()), shard_within_hosts=True)
        for step in range(STEPS):
            optimizer.zero_grad()
            for index in range(2):
                run.loss(model, 10 * step + index).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        states.append(optimizer.state_dict()["state"])
        if run.distributed:
            share = int(re.findall(r"updates (\d+)%", optimizer.describe())[0])
            assert share == pytest.approx(100 / hvd.local_size(), abs=3)
        return model

    like_one_process(train, shards=[shard])
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=1e-11)
