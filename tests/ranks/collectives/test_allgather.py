"""Allgather joins the first dimension in rank order. Ranks may give different numbers of rows."""

import pytest
import torch
from harness import data

ROWS = {
    "equal": lambda rank: 3,
    "rising": lambda rank: 2 * rank + 1,
    "none_from_some": lambda rank: 5 * (rank % 2),
    "none_at_all": lambda rank: 0,
    "one_long": lambda rank: 50_001 if rank == 1 else 1,
    "all_long": lambda rank: 11_000 + rank,
}


@pytest.mark.parametrize("rows", ROWS)
def test_rows_are_joined_in_rank_order(api, rows, rank, size):
    for rest in (), (3,), (2, 0):
        inputs = [data.sample(other, (ROWS[rows](other), *rest)) for other in range(size)]
        array = api.array(inputs[rank])
        for result in api.allgather(array), api.synchronize(api.allgather_async(array, "rows")):
            assert type(result) is type(array)
            data.assert_equal(result, torch.cat(inputs), f"rows of {rest}")
            result[...] = 0
        data.assert_equal(array, inputs[rank], "the input")


def test_every_type(api, rank, size):
    for dtype in filter(api.has, data.DTYPES):
        inputs = [data.sample(other, (other + 1, 3), dtype) for other in range(size)]
        data.assert_equal(api.allgather(api.array(inputs[rank])), torch.cat(inputs))


def test_a_zero_dimensional_input_is_one_row(api, rank, size):
    inputs = data.samples(size, ())
    data.assert_equal(api.allgather(api.array(inputs[rank])), torch.stack(inputs))


def test_several_mebibytes(api, rank, size):
    inputs = [data.sample(other, 1_000_003 + other, torch.int16) for other in range(size)]
    data.assert_equal(api.allgather(api.array(inputs[rank])), torch.cat(inputs))
