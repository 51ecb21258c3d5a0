"""Each rank deals its rows out to all ranks."""

import numpy as np
import pytest
import torch
from harness import data
from harness.layouts import FEW

import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)


def dealt(inputs, splits, rank):
    parts = [rows[: sum(own)].split(own)[rank] for rows, own in zip(inputs, splits, strict=True)]
    return torch.cat(parts)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.bool, torch.complex64], ids=str)
def test_equal_splits(api, dtype, rank, size):
    inputs = data.samples(size, (2 * size, 3), dtype)
    result = api.alltoall(api.array(inputs[rank]))
    data.assert_equal(result, dealt(inputs, [[2] * size] * size, rank))


@pytest.mark.parametrize("seed", range(6))
def test_random_splits_with_empty_and_long_parts(api, seed, rank, size):
    random = np.random.default_rng(seed)
    splits = random.choice([0, 0, 1, 7, 40_001], (size, size)).tolist()
    inputs = [data.sample(r, (sum(splits[r]) + seed % 2, 2), seed=seed) for r in range(size)]
    result, received = api.alltoall(api.array(inputs[rank]), splits[rank])
    data.assert_equal(result, dealt(inputs, splits, rank))
    data.assert_equal(received, torch.tensor([own[rank] for own in splits], dtype=torch.int32))


def test_the_asynchronous_form_always_gives_the_pair(api, rank, size):
    inputs = data.samples(size, (3, size))
    handle = api.alltoall_async(api.array(inputs[rank]).T, name="columns")
    result, received = api.synchronize(handle)
    data.assert_equal(result, torch.stack([tensor[:, rank] for tensor in inputs]))
    assert received.tolist() == [1] * size


def test_the_gradient_goes_back_the_way_the_rows_came(rank, size, device):
    splits = torch.tensor([(rank + peer) % 3 for peer in range(size)], dtype=torch.int32)
    rows = torch.ones(int(splits.sum()) + 1, 2, requires_grad=True)
    result, received = hvd.alltoall(rows, splits)
    assert not received.requires_grad
    (result * (rank + 1)).sum().backward()
    expected = [*torch.arange(1.0, size + 1).repeat_interleave(splits).tolist(), 0]
    assert rows.grad[:, 0].tolist() == expected


@pytest.mark.several_ranks
def test_bad_splits_are_refused(size):
    rows = torch.ones(size + 1)
    for splits, complaint in [
        (None, "equally"),
        ([1] * (size + 1), "entries"),
        ([2] * size, "at most"),
        ([-1] + [1] * (size - 1), "0 or more"),
        (torch.ones(size), "integers"),
        (3, "integers"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            hvd.alltoall(rows, splits)
    with pytest.raises(ValueError, match="scalar"):
        hvd.alltoall(torch.tensor(1.0))


@pytest.mark.several_ranks
def test_rows_of_different_shapes_are_a_mismatch(rank, size):
    with pytest.raises(hvd.MismatchError, match="Only the first dimension"):
        hvd.alltoall(torch.ones(size, 2 + (rank == 1)))
    assert hvd.alltoall(torch.full([size], float(rank))).tolist() == list(range(size))
