"""Random programs of collectives. All ranks draw the same calls, and make them in their own way."""

import random

import pytest
import torch
from harness import data, peers

import rondel.torch as hvd
from rondel._settings import ALGORITHMS


def draw_shape(shared):
    shape = [shared.choice([0, 1, 1, 2, 3, 5, 8]) for _ in range(shared.randrange(3))]
    shape.insert(shared.randint(0, len(shape)), int(2 ** shared.uniform(0, 12)))
    return shape


def scatter_in_memory(tensor, own):
    """The same values, with the dimensions in another order and perhaps with gaps."""
    order = own.sample(range(tensor.ndim), tensor.ndim)
    gap = own.choice([1, 1, 2])
    base = torch.empty([*(tensor.shape[axis] for axis in order), gap], dtype=tensor.dtype)
    return base[..., 0].permute([order.index(axis) for axis in range(tensor.ndim)]).copy_(tensor)


def draw_call(name, shared, own):
    """A function that starts a call, and one that checks its result."""
    rank, size = hvd.rank(), hvd.size()
    kind = shared.choice(["allreduce", "allreduce", "broadcast", "allgather", "reducescatter"])
    dtype, shape, seed = shared.choice(data.DTYPES), draw_shape(shared), shared.getrandbits(32)
    rows = [shared.randint(0, shape[0]) if kind == "allgather" else shape[0] for _ in range(size)]
    inputs = [data.sample(other, (rows[other], *shape[1:]), dtype, seed) for other in range(size)]
    options, suffix = {}, ""
    if kind == "allreduce":
        options = {"op": shared.choice(data.reductions(dtype))}
        options["algorithm"], suffix = shared.choice(ALGORITHMS), own.choice(["", "_"])
    elif kind == "broadcast":
        options, suffix = {"root_rank": shared.randrange(size)}, own.choice(["", "_"])
    elif kind == "reducescatter":
        options = {"op": hvd.Sum if dtype is torch.bool else shared.choice([hvd.Sum, hvd.Average])}
    tensor = scatter_in_memory(inputs[rank], own)
    note = f"{kind}{suffix} {dtype} {shape} {options}, strides {tensor.stride()}"

    def check(result):
        if kind == "allgather":
            data.assert_equal(result, torch.cat(inputs), note)
        elif kind == "broadcast":
            data.assert_equal(result, inputs[options["root_rank"]], note)
        else:
            mine = data.share(shape[0], rank, size) if kind == "reducescatter" else slice(None)
            data.assert_reduced(result, [each[mine] for each in inputs], options["op"], note)
        return [] if kind == "reducescatter" else [result]

    return lambda: getattr(hvd, f"{kind}_async{suffix}")(tensor, name=name, **options), check


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program(seed, rank, layout):
    shared = random.Random(f"{seed} {layout.name}")
    own = random.Random(f"{seed} {layout.name} {rank}")
    common = []
    for _ in range(12):
        named = shared.random() < 0.5
        names = [str(index) if named else None for index in range(shared.randint(1, 6))]
        calls = [draw_call(name, shared, own) for name in names]
        order = own.sample(range(len(calls)), len(calls)) if named else range(len(calls))
        handles = {index: calls[index][0]() for index in order}
        results = {i: hvd.synchronize(handles[i]) for i in own.sample(order, len(order))}
        for index, (_, check) in enumerate(calls):
            common += check(results[index])
    peers.assert_same_bits(*common)
