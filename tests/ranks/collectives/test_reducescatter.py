"""Reducescatter gives each rank its rows of the reduction. The first ranks get any spare rows."""

import pytest
import torch
from harness import data

import rondel.torch as hvd
from rondel import Average, Sum


def own_rows(inputs, rank):
    return [tensor[data.share(len(tensor), rank, len(inputs))] for tensor in inputs]


@pytest.mark.parametrize("rest", [(), (3,), (2, 0)], ids=str)
def test_any_number_of_rows(api, rest, rank, size):
    for rows in 0, 1, size - 1, size, size + 1, 4 * size - 1, 2049, 32768 * size + 1:
        inputs = data.samples(size, (rows, *rest))
        array = api.array(inputs[rank])
        result = api.reducescatter(array)
        assert type(result) is type(array)
        data.assert_reduced(result, own_rows(inputs, rank), Average, f"{rows} rows")
        result = api.synchronize(api.reducescatter_async(array, name="rows", op=Sum))
        data.assert_reduced(result, own_rows(inputs, rank), Sum, f"{rows} rows")
        result[...] = 0
        data.assert_equal(array, inputs[rank], "the input")


def test_every_type(api, rank, size):
    for dtype in filter(api.has, data.DTYPES):
        for rows in 7, 3001:
            inputs = data.samples(size, (rows, 3), dtype)
            for op in data.reductions(dtype):
                result = api.reducescatter(api.array(inputs[rank]), op=op)
                data.assert_reduced(result, own_rows(inputs, rank), op, f"{dtype}, {rows} rows")


def test_a_few_rows_of_mebibytes(rank, size, device):
    inputs = data.samples(size, (3, 400_001))
    data.assert_reduced(hvd.reducescatter(inputs[rank].to(device)), own_rows(inputs, rank), Average)


@pytest.mark.parametrize("op", [Sum, Average], ids=["sum", "average"])
def test_scale_factors(api, op, rank, size):
    inputs = data.samples(size, 9001)
    array = api.array(inputs[rank])
    result = api.reducescatter(array, op=op, prescale_factor=0.3, postscale_factor=-7)
    data.assert_reduced(result, own_rows(inputs, rank), op, factor=0.3 * -7)
    data.assert_equal(array, inputs[rank], "the input")


@pytest.mark.parametrize("value", [60_000, 1e-7])
def test_a_float16_average_neither_overflows_nor_vanishes(value, size):
    tensor = torch.full([5000 * size], value, dtype=torch.float16)
    data.assert_equal(hvd.reducescatter(tensor), tensor[:5000])


def test_fp16_compression(rank, size, device):
    inputs = data.samples(size, 9001)
    result = hvd.reducescatter(inputs[rank].to(device), compression=hvd.Compression.fp16)
    assert result.dtype == torch.float32
    data.assert_equal(result.half().float(), result, "float16 holds the result")
    data.assert_reduced(result.half(), [rows.half() for rows in own_rows(inputs, rank)], Average)
