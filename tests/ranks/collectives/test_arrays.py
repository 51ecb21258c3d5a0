"""Plain `rondel` takes NumPy's arrays, and any other that speaks DLPack."""

import pytest
import torch
from harness import data
from harness.layouts import FEW

import rondel
import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)


class Foreign:
    """An array of some library that Rondel has never heard of."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_every_type_and_reduction(rank, size, xp):
    for dtype in (dtype for dtype in data.DTYPES if dtype is not torch.bfloat16):
        inputs = data.samples(size, 37, dtype)
        for op in data.reductions(dtype):
            result = rondel.allreduce(xp.array(inputs[rank].numpy()), op=op)
            data.assert_reduced(result, inputs, op, str(dtype))


@pytest.mark.parametrize("cut", [lambda base: base, lambda base: base[:, 1]], ids=["whole", "view"])
def test_a_foreign_array(cut, rank, size, xp):
    bases = data.samples(size, (3001, 3))
    inputs = [cut(base) for base in bases]
    array = cut(xp.array(bases[rank].numpy()))
    foreign = Foreign(array)
    data.assert_reduced(rondel.allreduce(foreign), inputs, rondel.Average)
    data.assert_equal(rondel.allgather(foreign), torch.cat(inputs))
    data.assert_equal(rondel.broadcast(foreign, size - 1), inputs[-1])
    data.assert_equal(array, inputs[rank], "the input")

    assert rondel.allreduce_(foreign, op=rondel.Max) is foreign
    data.assert_reduced(array, inputs, rondel.Max)


def test_a_tensor_is_a_dlpack_array_too(rank, size, device):
    inputs = data.samples(size, 37)
    tensor = inputs[rank].to(device, copy=True)
    assert rondel.allreduce_(tensor) is tensor
    data.assert_reduced(tensor, inputs, rondel.Average)


@pytest.mark.gpu(None, "cuda")
def test_an_array_on_one_rank_meets_tensors_on_the_others(rank, size, device, xp):
    inputs = data.samples(size, (3, 3001))
    if rank == 0:
        result = rondel.allreduce(xp.array(inputs[rank].numpy()))
    else:
        result = hvd.allreduce(inputs[rank].to(device))
    data.assert_reduced(result, inputs, rondel.Average)
