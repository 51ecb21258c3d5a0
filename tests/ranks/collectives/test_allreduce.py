"""Allreduce: every algorithm, type, reduction and length."""

import math

import pytest
import torch
from harness import data, peers
from harness.layouts import FEW

import rondel.torch as hvd
from rondel import Average, Max, Min, Product, Sum
from rondel._settings import ALGORITHMS

# In float32 elements: a vector, a rank's least share, the payload that travels with a signature,
# and one, two and four chunks.
BORDERS = (16, 64, 2048, 32768, 65536, 131072)
# A short tensor travels with its signature. Only a long one goes by an algorithm's schedule.
SHORT, LONG = 37, 9001


@pytest.mark.parametrize("dtype", data.DTYPES, ids=data.name_of)
def test_every_type_and_reduction(dtype, rank, size, device):
    results = []
    for length in SHORT, LONG:
        inputs = data.samples(size, length, dtype)
        for op in data.reductions(dtype):
            for algorithm in ALGORITHMS:
                results.append(hvd.allreduce(inputs[rank].to(device), op=op, algorithm=algorithm))
                data.assert_reduced(results[-1], inputs, op, f"{algorithm} [{length}]")
    peers.assert_same_bits(*results)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_length(algorithm, rank, size, device):
    near_borders = [border + step for border in BORDERS for step in (-1, 0, 1)]
    lengths = [0, 1, 2, 3, size - 1, size + 1, 64 * size + 1, 32768 * size + 1, *near_borders]
    longest = data.samples(size, max(lengths))
    results = []
    for length in lengths:
        inputs = [tensor[:length] for tensor in longest]
        # The result lands between two guards, which an overrun would change.
        guarded = torch.full([length + 2], 99.0)
        guarded[1:-1] = inputs[rank]
        hvd.allreduce_(guarded[1:-1], op=Sum, algorithm=algorithm)
        data.assert_reduced(guarded[1:-1], inputs, Sum, f"[{length}]")
        assert guarded[0] == guarded[-1] == 99
        results.append(hvd.allreduce(inputs[rank].to(device), op=Sum, algorithm=algorithm))
        data.assert_equal(results[-1], guarded[1:-1], f"out of place [{length}]")
    peers.assert_same_bits(*results)


def test_several_mebibytes(rank, size, device):
    inputs = data.samples(size, 1_300_003)
    results = [hvd.allreduce(inputs[rank].to(device), algorithm=name) for name in ALGORITHMS]
    for algorithm, result in zip(ALGORITHMS, results, strict=True):
        data.assert_reduced(result, inputs, Average, algorithm)
    peers.assert_same_bits(*results)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint64, torch.bfloat16], ids=data.name_of)
def test_averages_of_other_widths_span_chunks(dtype, rank, size, device):
    inputs = data.samples(size, 140_001 // dtype.itemsize, dtype)
    for algorithm in ALGORITHMS[1:]:
        result = hvd.allreduce(inputs[rank].to(device), algorithm=algorithm)
        data.assert_reduced(result, inputs, Average, algorithm)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (2, 3, 5), (3, 3001)], ids=str)
def test_every_variant(api, shape, rank, size):
    inputs = data.samples(size, shape)
    for call in api.allreduce, lambda array: api.synchronize(api.allreduce_async(array)):
        array = api.array(inputs[rank])
        result = call(array)
        assert type(result) is type(array)
        data.assert_reduced(result, inputs, Average)
        result[...] = 0
        data.assert_equal(array, inputs[rank], "the input")
    for call in api.allreduce_, lambda array: api.synchronize(api.allreduce_async_(array)):
        array = api.array(inputs[rank])
        assert call(array) is array
        data.assert_reduced(array, inputs, Average)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_horovods_average_argument(api, rank, size):
    inputs = data.samples(size, 5)
    data.assert_reduced(api.allreduce(api.array(inputs[rank]), True, "a"), inputs, Average)
    data.assert_reduced(api.allreduce(api.array(inputs[rank]), False, "b"), inputs, Sum)
    data.assert_reduced(api.allreduce_(api.array(inputs[rank]), None, "c", Max), inputs, Max)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_bits_do_not_depend_on_who_comes_first(algorithm, rank, size, device):
    for length in SHORT, 70_001:
        tensor = data.sample(rank, length).to(device)
        first = hvd.allreduce(tensor, algorithm=algorithm)
        for late in range(size):
            if rank == late:
                peers.meet()
            handle = hvd.allreduce_async(tensor, algorithm=algorithm)
            if rank != late:
                peers.meet()
            data.assert_equal(hvd.synchronize(handle), first, f"rank {late} last")


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, 60_000),
        (torch.float16, 1e-7),
        (torch.bfloat16, 3e38),
        (torch.float32, 3e38),
        (torch.float32, 1e-45),
        (torch.float64, 1.7e308),
    ],
    ids=data.name_of,
)
def test_an_average_neither_overflows_nor_vanishes(dtype, value, layout):
    # A vendor keeps its own rounding: it divides first, and so loses the last subnormals.
    is_vendors = {"vendor": True, "auto": layout.transport == "nccl" and dtype != torch.float16}
    for length in SHORT, LONG:
        tensor = torch.full([length], value, dtype=dtype)
        tensor[::2] *= -1
        assert 0 < tensor[1] < math.inf
        for algorithm in ALGORITHMS:
            result = hvd.allreduce(tensor, algorithm=algorithm)
            limits = torch.finfo(dtype)
            lost = 8 * limits.tiny * limits.eps if is_vendors.get(algorithm) else 0
            torch.testing.assert_close(result, tensor, rtol=2 * limits.eps, atol=lost)


def test_large_float16_values_that_differ_average_rightly(rank, size, device):
    inputs = [55_000 + 5_000 * tensor for tensor in data.samples(size, LONG, torch.float16)]
    for algorithm in ALGORITHMS:
        result = hvd.allreduce(inputs[rank].to(device), algorithm=algorithm)
        data.assert_reduced(result, inputs, Average, algorithm)


@pytest.mark.parametrize("dtype", data.SIGNED + data.UNSIGNED, ids=data.name_of)
def test_integer_averages_are_exact_at_the_ends_of_the_range(dtype, rank, size, device):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    rows = [[least, most, least + r, most - r, max(least, -1) * (r == 0)] for r in range(size)]
    inputs = [torch.tensor(row, dtype=dtype, device="cpu") for row in rows]
    data.assert_reduced(hvd.allreduce(inputs[rank].to(device)), inputs, Average)


@pytest.mark.parametrize("dtype", data.FLOATS, ids=data.name_of)
def test_one_ranks_nan_or_infinity_reaches_all(dtype, rank, size):
    tensor = torch.ones(LONG, dtype=dtype)
    tensor[rank], tensor[size + rank] = math.nan, math.inf
    tensor[-1] = -0.0 if rank % 2 else 0.0
    results = []
    for algorithm in ALGORITHMS:
        for op in Sum, Average, Min, Max, Product:
            results.append(result := hvd.allreduce(tensor, op=op, algorithm=algorithm))
            assert result[:size].isnan().all()
            assert (result[size : 2 * size] == (1 if op == Min and size > 1 else math.inf)).all()
            assert result[2 * size :].isfinite().all()
    peers.assert_same_bits(*results)


@pytest.mark.parametrize("dtype", [*data.FLOATS, torch.complex64], ids=data.name_of)
def test_scale_factors(dtype, rank, size, device):
    for length in SHORT, LONG:
        inputs = data.samples(size, length, dtype)
        for op in Sum, Average:
            for before, after in (0.3, 1.0), (1.0, -7.0), (2.5, 0.1):
                tensor = inputs[rank].to(device, copy=True)
                options = {"op": op, "prescale_factor": before, "postscale_factor": after}
                result = hvd.allreduce(tensor, **options)
                data.assert_reduced(result, inputs, op, str(options), factor=before * after)
                data.assert_equal(hvd.allreduce_(tensor, **options), result, "in place")


def test_prescaling_comes_before_the_reduction(api, rank, size):
    inputs = data.samples(size, LONG)
    result = api.allreduce(api.array(inputs[rank]), op=Max, prescale_factor=-1, postscale_factor=-1)
    data.assert_reduced(result, inputs, Min)


@pytest.mark.parametrize("op", [Sum, Average], ids=["sum", "average"])
def test_integers_truncate_at_each_scaling(api, op, rank, size):
    rows = [[(value * 7 + other) for value in range(-50, 50)] for other in range(size)]
    sums = [sum(int(value * 0.75) for value in column) for column in zip(*rows, strict=True)]
    expected = [int(total * 2.5 / (size if op == Average else 1)) for total in sums]
    array = api.array(torch.tensor(rows[rank], dtype=torch.int32, device="cpu"))
    result = api.allreduce(array, op=op, prescale_factor=0.75, postscale_factor=2.5)
    assert result.tolist() == expected


@pytest.mark.several_ranks
def test_fp16_compression_halves_the_traffic(rank, size, device, counted):
    inputs = data.samples(size, 100_000)
    with counted() as plain:
        hvd.allreduce(inputs[rank].to(device), compression=hvd.Compression.none, algorithm="ring")
    with counted() as halved:
        result = hvd.allreduce(
            inputs[rank].to(device), compression=hvd.Compression.fp16, algorithm="ring"
        )
    assert result.dtype == torch.float32
    data.assert_reduced(result.half(), [tensor.half() for tensor in inputs], Average)
    sent = [counts["sent"] for counts in (plain, halved)]
    assert sent[1] == pytest.approx(sent[0] / 2, rel=0.02)


@pytest.mark.layouts(*FEW)
def test_fp16_compression_leaves_integers_alone(rank, size, device):
    inputs = data.samples(size, SHORT, torch.int64)
    result = hvd.allreduce(inputs[rank].to(device), compression=hvd.Compression.fp16)
    data.assert_reduced(result, inputs, Average)


@pytest.mark.layouts(*FEW)
def test_tensors_that_require_gradients(rank, size, device):
    inputs = data.samples(size, SHORT)
    parameter = torch.nn.Parameter(inputs[rank].to(device, copy=True))
    data.assert_reduced(hvd.allreduce(parameter * 1), inputs, Average)
    data.assert_reduced(hvd.allreduce_(parameter), inputs, Average)
    assert parameter.requires_grad
