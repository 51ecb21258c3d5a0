"""Reduce and gather give their result to the root alone, and scatter deals the root's rows out."""

import pytest
import torch
from harness import data

import rondel.torch as hvd
from rondel import Average, Max, MismatchError, Product, Sum


def test_reduce_at_every_root(api, rank, size):
    for root in range(size):
        for shape in (), (0, 3), (5, 3), (300_001,):
            inputs = data.samples(size, shape, seed=root)
            result = api.reduce(array := api.array(inputs[rank]), root)
            if rank == root:
                data.assert_reduced(result, inputs, Average, f"{shape} at {root}")
            else:
                assert tuple(result.shape) == (0,)
            data.assert_equal(array, inputs[rank], "the input")


def test_reduce_of_every_type(api, rank, size):
    for dtype in filter(api.has, data.DTYPES):
        inputs = data.samples(size, 3001, dtype)
        for op in data.reductions(dtype):
            result = api.synchronize(api.reduce_async(api.array(inputs[rank]), size - 1, op=op))
            if rank == size - 1:
                data.assert_reduced(result, inputs, op, str(dtype))


def test_reduce_with_factors(api, rank, size):
    inputs = data.samples(size, 70_001)
    array = api.array(inputs[rank])
    result = api.reduce(array, 0, op=Sum, prescale_factor=0.3, postscale_factor=-7)
    if rank == 0:
        data.assert_reduced(result, inputs, Sum, factor=0.3 * -7)
    data.assert_equal(array, inputs[rank], "the input")


@pytest.mark.parametrize("unit", [1, 40_001])
def test_gather_of_unequal_rows(api, unit, rank, size):
    inputs = [data.sample(other, (unit * (other % 3), 2)) for other in range(size)]
    for root in range(size):
        result = api.gather(api.array(inputs[rank]), root)
        data.assert_equal(result, torch.cat(inputs) if rank == root else inputs[0][:0])


def test_gather_of_scalars(api, rank, size):
    result = api.synchronize(api.gather_async(api.array(torch.tensor([rank]))[0, ...], 0))
    assert data.on_cpu(result).tolist() == (list(range(size)) if rank == 0 else [])


@pytest.mark.parametrize("others_have_rows", [True, False])
def test_scatter_divides_as_reducescatter_does(api, others_have_rows, rank, size):
    for root, rows in enumerate([0, size - 1, 4 * size + 1, 50_000 * size]):
        whole, root = data.sample(root, (rows, 3)), root % size
        own = whole if rank == root else torch.zeros(rows * others_have_rows, 3, device="cpu")
        result = api.scatter(api.array(own), root)
        data.assert_equal(result, whole[data.share(rows, rank, size)], f"{rows} rows")


def test_scatter_by_the_roots_splits(api, rank, size):
    splits = [other % 3 for other in range(size)]
    whole = data.sample(0, (sum(splits) + 1, 2))
    handle = api.scatter_async(api.array(whole), size - 1, splits if rank == size - 1 else None)
    data.assert_equal(api.synchronize(handle), whole[:-1].split(splits)[rank])


@pytest.mark.several_ranks
def test_roots_are_ranks_of_the_job(added, rank, size):
    members, own = added([0, size - 1]), torch.tensor([float(rank)])
    if members.included():
        is_root, options = rank == size - 1, {"root_rank": size - 1, "process_set": members}
        assert hvd.reduce(own, op=Sum, **options).tolist() == [size - 1] * is_root
        assert hvd.gather(own, **options).tolist() == [0, size - 1] * is_root
        assert hvd.scatter(torch.arange(2) + rank, **options).tolist() == [size - 1 + is_root]


@pytest.mark.several_ranks
@pytest.mark.parametrize("call", ["reduce", "gather", "scatter"])
def test_ranks_that_disagree_on_the_root_are_named(call, rank):
    with pytest.raises(MismatchError, match=rf"(?s)disagree on {call} .*root_rank=0.*root_rank=1"):
        getattr(hvd, call)(torch.ones(4), min(rank, 1))


def loss_of(result, rank):
    return (result.double().sin() * (rank + 2)).sum()


@pytest.mark.parametrize("suffix", ["", "_async"])
@pytest.mark.parametrize(
    ("call", "options", "whole"),
    [
        ("reduce", {"op": Average}, lambda inputs: torch.stack(inputs).mean(0)),
        ("reduce", {"op": Max}, lambda inputs: torch.stack(inputs).amax(0)),
        ("gather", {}, torch.cat),
        ("scatter", {}, lambda inputs: inputs[-1]),
        ("reducescatter", {"op": Product}, lambda inputs: torch.stack(inputs).prod(0)),
    ],
    ids=["mean", "max", "gather", "scatter", "product"],
)
def test_derivatives_are_those_of_all_ranks_losses(
    call, options, whole, suffix, rank, size, device
):
    inputs = [t.requires_grad_() for t in data.samples(size, (2 * size + 1, 2), torch.float64)]
    result = whole(inputs)
    if "scatter" in call:
        total = sum(loss_of(result[data.share(len(result), r, size)], r) for r in range(size))
    else:
        total = loss_of(result, size - 1)
    (expected,) = torch.autograd.grad(total, inputs[rank], materialize_grads=True)
    own = inputs[rank].detach().to(device).requires_grad_()
    root = {} if call == "reducescatter" else {"root_rank": size - 1}
    outcome = getattr(hvd, call + suffix)(own, **root, **options)
    loss_of(hvd.synchronize(outcome) if suffix else outcome, rank).backward()
    torch.testing.assert_close(data.on_cpu(own.grad), expected)
