"""Calls on several tensors at once."""

import numpy as np
import pytest
import torch
from harness import data, peers
from harness.layouts import FEW

import rondel
import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)

FORMS = [
    ((5, 3), torch.float32),
    ((0,), torch.float32),
    ((7,), torch.int64),
    ((40_001,), torch.float32),
]


def everyones(size):
    return [data.samples(size, shape, dtype, seed) for seed, (shape, dtype) in enumerate(FORMS)]


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum, hvd.Max], ids=repr)
@pytest.mark.parametrize("suffix", ["", "_", "_async", "_async_"])
def test_allreduce(api, suffix, op, rank, size, counted):
    inputs = everyones(size)
    own = [api.array(tensors[rank]) for tensors in inputs]
    with counted() as counts:
        results = getattr(api, f"grouped_allreduce{suffix}")(own, op=op, name="group")
        results = api.synchronize(results) if "async" in suffix else results
    assert counts["operations"] == 2, "one for each dtype"
    assert type(results) is (tuple if suffix else list)
    for result, given, tensors in zip(results, own, inputs, strict=True):
        data.assert_reduced(result, tensors, op)
        assert (result is given) == suffix.endswith("_")
        if result is not given:
            data.assert_equal(given, tensors[rank])
    peers.assert_same_bits(*map(data.on_cpu, results))


def test_a_view_and_a_repeated_tensor_are_reduced_once_in_place(rank, size, device):
    inputs = data.samples(size, (4, 3))
    matrix, repeated = inputs[rank].to(device, copy=True), inputs[rank].to(device, copy=True)
    hvd.grouped_allreduce_([repeated, matrix[:, 1], repeated], op=hvd.Sum)
    data.assert_reduced(repeated, inputs, hvd.Sum)
    data.assert_reduced(matrix[:, 1], [tensor[:, 1] for tensor in inputs], hvd.Sum)
    data.assert_equal(matrix[:, 0], inputs[rank][:, 0])


@pytest.mark.parametrize("suffix", ["", "_async"])
def test_allgather_and_reducescatter(api, suffix, rank, size):
    def call(kind, tensors, **options):
        results = getattr(api, f"grouped_{kind}{suffix}")(list(map(api.array, tensors)), **options)
        return api.synchronize(results) if suffix else results

    inputs = everyones(size)
    gathered = call("allgather", [tensors[rank][: rank + 1] for tensors in inputs], name="rows")
    scattered = call("reducescatter", [tensors[rank] for tensors in inputs], op=hvd.Sum)
    assert (type(gathered), type(scattered)) == (tuple, tuple if suffix else list)
    for rows, part, tensors in zip(gathered, scattered, inputs, strict=True):
        data.assert_equal(rows, torch.cat([own[: r + 1] for r, own in enumerate(tensors)]))
        share = data.share(len(tensors[0]), rank, size)
        data.assert_reduced(part, [own[share] for own in tensors], hvd.Sum)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("allreduce", {"op": hvd.Sum, "prescale_factor": 0.5}),
        ("allreduce", {"compression": hvd.Compression.fp16}),
        ("allgather", {}),
        ("reducescatter", {"op": hvd.Sum, "postscale_factor": 3.0}),
    ],
    ids=["allreduce", "compressed", "allgather", "reducescatter"],
)
def test_gradients_are_those_of_the_single_calls(name, options, rank, size, device):
    def gradients(collective):
        own = [
            data.sample(rank, shape, seed=1).to(device).requires_grad_() for shape in [(5, 2), (3,)]
        ]
        results = collective(own)
        sum((r * data.sample(rank, r.shape, seed=2).to(device)).sum() for r in results).backward()
        return [tensor.grad for tensor in own]

    together = gradients(lambda own: getattr(hvd, f"grouped_{name}")(own, **options))
    apart = gradients(lambda own: [getattr(hvd, name)(tensor, **options) for tensor in own])
    torch.testing.assert_close(together, apart)


def test_bad_arguments_start_nothing(counted):
    assert hvd.grouped_allreduce([]) == []
    with counted() as counts:
        with pytest.raises(TypeError, match="list of tensors"):
            hvd.grouped_allreduce(torch.ones(3, 3))
        with pytest.raises(ValueError, match="Average of bool"):
            hvd.grouped_allreduce([torch.ones(3), torch.ones(3, dtype=torch.bool)])
        with pytest.raises(ValueError, match="scalar"):
            rondel.grouped_reducescatter([np.ones(3), np.ones(())])
        if torch.ones(3).is_cuda:
            with pytest.raises(hvd.RondelError, match="all on the CPU or all on the GPU"):
                hvd.grouped_allreduce([torch.ones(3), torch.ones((), device="cpu")])
        hvd.barrier()
    assert counts["operations"] == 1


@pytest.mark.several_ranks
def test_a_mismatch_names_the_tensor_and_changes_none(rank):
    own = [torch.full([3], float(rank)), torch.full([2, 1 + (rank == 1)], rank)]
    with pytest.raises(hvd.MismatchError, match=r"rank 1 +tensor 1 int64 \[2, 2\]"):
        hvd.grouped_allreduce_(own, name="group")
    assert own[0].tolist() == [rank] * 3
    assert hvd.grouped_allreduce([own[0]], name="group", op=hvd.Min)[0].tolist() == [0] * 3


def test_objects_are_gathered(api, rank, size):
    assert api.allgather_object({rank: "x" * 5000 * rank}) == [
        {other: "x" * 5000 * other} for other in range(size)
    ]
    with pytest.raises(hvd.RondelError, match=f"rank {size - 1} cannot pickle"):
        api.allgather_object((n for n in ()) if rank == size - 1 else None)
