"""Broadcast of tensors and of objects, from every root."""

import pytest
import torch
from harness import data

import rondel.torch as hvd


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3, 5), (2049,), (32769,)], ids=str)
def test_every_variant_from_every_root(api, shape, rank, size):
    inputs = data.samples(size, shape)
    for root in range(size):
        array = api.array(inputs[rank])
        for result in api.broadcast(array, root), api.synchronize(api.broadcast_async(array, root)):
            assert type(result) is type(array)
            data.assert_equal(result, inputs[root], f"root {root}")
            result[...] = 0
        data.assert_equal(array, inputs[rank], "the input")

        assert api.broadcast_(array, root_rank=root, name="in place") is array
        data.assert_equal(array, inputs[root], f"root {root}")
        array = api.array(inputs[rank])
        assert api.synchronize(api.broadcast_async_(array, root)) is array
        data.assert_equal(array, inputs[root], f"root {root}")


def test_every_type(api, rank, size):
    for dtype in filter(api.has, data.DTYPES):
        inputs = data.samples(size, 37, dtype)
        data.assert_equal(api.broadcast(api.array(inputs[rank]), size - 1), inputs[-1])


@pytest.mark.parametrize("length", [5, 3_000_001])
def test_any_bits_arrive_unchanged(length, rank, size, device):
    # Among these are NaNs of every form, subnormals and negative zero.
    bits = data.sample(rank, length, torch.int16).to(device)
    hvd.broadcast_(bits.view(torch.float16), size // 2)
    data.assert_equal(bits, data.sample(size // 2, length, torch.int16))


def test_objects_from_every_root(api, rank, size):
    def message(rank):
        return {"rank": rank, "text": "é" * 5000 * rank, "nested": [(1.5, None), {b"x"}]}

    for root in range(size):
        assert api.broadcast_object(message(rank), root) == message(root)


def test_other_ranks_may_pass_none_for_the_object(api, rank):
    payload = bytes(range(256)) * 4099
    assert api.broadcast_object(payload if rank == 0 else None) == payload
    assert api.broadcast_object(None if rank == 0 else "unused", name="nothing") is None


def test_an_object_may_be_a_closure(api, rank, size):
    add = api.broadcast_object(lambda value: value + rank, root_rank=size - 1)
    assert add(10) == 10 + size - 1
