"""The collectives' derivatives, against those of the same function of all ranks' tensors."""

import pytest
import torch
from harness import data
from harness.layouts import LOOPS
from harness.training import STEPS, network, sgd
from torch import nn

import rondel.torch as hvd

pytestmark = pytest.mark.layouts("alone", *LOOPS)
REDUCE = {
    hvd.Average: torch.mean,
    hvd.Sum: torch.sum,
    hvd.Min: torch.amin,
    hvd.Max: torch.amax,
    hvd.Product: torch.prod,
}
SCALED = {"prescale_factor": -0.5, "postscale_factor": 3.0}


def in_place(call):
    def collective(own):
        result = call(tensor := own * 1)
        hvd.synchronize(result) if isinstance(result, int) else None
        return tensor

    return collective


def reductions(op):
    def reference(stack, rank):
        return 3 * REDUCE[op](-0.5 * stack, 0)

    return {
        f"allreduce {op.name}": (lambda x: hvd.allreduce(x, op=op, **SCALED), reference),
        f"grouped {op.name}": (
            lambda x: hvd.grouped_allreduce([x * 2, x], op=op, **SCALED)[1],
            reference,
        ),
        f"in place {op.name}": (in_place(lambda x: hvd.allreduce_(x, op=op, **SCALED)), reference),
    }


def scatters(op):
    def reference(stack, rank):
        return (3 * REDUCE[op](-0.5 * stack, 0)).chunk(len(stack))[rank]

    return {
        f"reducescatter {op.name}": (lambda x: hvd.reducescatter(x, op=op, **SCALED), reference),
        f"grouped scatter {op.name}": (
            lambda x: hvd.grouped_reducescatter([x], op=op, **SCALED)[0],
            reference,
        ),
    }


CASES = {
    **{name: case for op in REDUCE for name, case in reductions(op).items()},
    **scatters(hvd.Sum),
    **scatters(hvd.Average),
    "async in place": (in_place(hvd.allreduce_async_), lambda stack, _: stack.mean(0)),
    "grouped in place": (
        in_place(lambda x: hvd.grouped_allreduce_([x])),
        lambda stack, _: stack.mean(0),
    ),
    "async Max": (
        lambda x: hvd.synchronize(hvd.allreduce_async(x, op=hvd.Max)),
        lambda stack, _: stack.amax(0),
    ),
    "async allgather": (
        lambda x: hvd.synchronize(hvd.allgather_async(x)),
        lambda stack, _: stack.flatten(0, 1),
    ),
    "async broadcast": (
        lambda x: hvd.synchronize(hvd.broadcast_async(x, 0)),
        lambda stack, _: stack[0],
    ),
    "async grouped scatter": (
        lambda x: hvd.synchronize(hvd.grouped_reducescatter_async([x * 2, x]))[1],
        lambda stack, rank: stack.mean(0).chunk(len(stack))[rank],
    ),
    "async alltoall": (
        lambda x: hvd.synchronize(hvd.alltoall_async(x))[0],
        lambda stack, rank: stack.chunk(len(stack), 1)[rank].flatten(0, 1),
    ),
    "allgather": (hvd.allgather, lambda stack, _: stack.flatten(0, 1)),
    "grouped allgather": (
        lambda x: hvd.grouped_allgather([x])[0],
        lambda stack, _: stack.flatten(0, 1),
    ),
    "broadcast": (lambda x: hvd.broadcast(x, hvd.size() - 1), lambda stack, _: stack[-1]),
    "broadcast in place": (in_place(lambda x: hvd.broadcast_(x, 0)), lambda stack, _: stack[0]),
    "alltoall": (hvd.alltoall, lambda stack, rank: stack.chunk(len(stack), 1)[rank].flatten(0, 1)),
}


def inputs(size, device):
    """The first column is the same on all ranks, so that they tie, and the second has a zero."""
    stack = torch.stack(data.samples(size, (2 * size, 3), torch.float64)).to(device)
    stack[:, :, 0], stack[0, :, 1] = 0.75, 0
    return stack.requires_grad_()


def loss_of(rank, result):
    return ((rank + 1) * result).sin().sum()


@pytest.mark.parametrize("name", CASES)
def test_the_first_and_second_derivatives_of_the_sum_of_all_losses(name, device, rank, size):
    collective, reference = CASES[name]
    stack = inputs(size, device)
    total = sum(loss_of(r, reference(stack, r)) for r in range(size))
    (first,) = torch.autograd.grad(total, stack, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), stack)

    own = stack[rank].detach().requires_grad_()
    (slope,) = torch.autograd.grad(loss_of(rank, collective(own)), own, create_graph=True)
    torch.testing.assert_close(slope, first[rank])
    torch.testing.assert_close(torch.autograd.grad(slope.square().sum(), own)[0], second[rank])


@pytest.mark.parametrize("name", ["allreduce Max", "allgather", "reducescatter Sum"])
def test_torch_func_finds_the_same_gradient(name, device, rank, size):
    own = inputs(size, device)[rank].detach().requires_grad_()
    (expected,) = torch.autograd.grad(loss_of(rank, CASES[name][0](own)), own)
    found = torch.func.grad(lambda x: loss_of(rank, CASES[name][0](x)))(own.detach())
    torch.testing.assert_close(found, expected)


def test_horovods_conventions(restart, rank, size):
    restart(RONDEL_CONVENTIONS="horovod")

    def slope(collective):
        own = torch.full([size], rank + 1.0, requires_grad=True)
        (collective(own).sum() * (rank + 1)).backward()
        return own.grad

    weights = torch.arange(1.0, size + 1)
    torch.testing.assert_close(slope(hvd.allgather), weights.mean().expand(size))
    torch.testing.assert_close(
        slope(lambda x: hvd.broadcast(x, 0)), weights.mean().expand(size) * (rank == 0)
    )
    torch.testing.assert_close(slope(hvd.reducescatter), weights)
    torch.testing.assert_close(
        slope(lambda x: hvd.allreduce(x, op=hvd.Max)), weights.max().expand(size)
    )


def test_the_results_of_a_grouped_call_are_back_propagated_one_by_one():
    own = [torch.ones(2, requires_grad=True) for _ in range(2)]
    for result in hvd.grouped_allreduce(own):
        result.backward(torch.ones(2))
    assert [tensor.grad.tolist() for tensor in own] == [[1, 1]] * 2


def test_adasum_has_no_derivative():
    result = hvd.allreduce(torch.ones(2, requires_grad=True), op=hvd.Adasum)
    with pytest.raises(RuntimeError, match="Adasum has no derivative"):
        result.sum().backward()


def test_a_contrastive_loss_with_a_learned_temperature(like_one_process):
    def train(run):
        model = nn.ModuleDict({"tower": network()})
        model.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(STEPS):
            left, right = map(model["tower"], run.batch(step))
            if run.distributed:
                left, right = hvd.allgather(left), hvd.allgather(right)
            optimizer.zero_grad()
            logits = model.temperature * left @ right.T
            nn.functional.cross_entropy(logits, torch.arange(len(left))).backward()
            optimizer.step()
        return model

    like_one_process(train)
