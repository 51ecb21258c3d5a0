"""The native way of plain calls must be the general way in all but speed."""

import inspect
import pickle
import random
import time
import weakref

import pytest
import torch
from harness import data, peers

import rondel.torch as hvd

pytestmark = [
    pytest.mark.layouts("alone", "openmpi-2-shm", "openmpi-3-shm", "mpich-h1h1h2-auto"),
    pytest.mark.gpu(None),
]

CALLS = {
    "allreduce": {"op": hvd.Sum},
    "allreduce_": {"op": hvd.Max, "algorithm": "doubling"},
    "broadcast": {"root_rank": 0},
    "broadcast_": {"root_rank": 0},
    "allgather": {},
    "reducescatter": {"op": hvd.Sum},
    "alltoall": {},
}


@pytest.mark.parametrize("name", CALLS)
def test_ranks_may_take_different_ways_and_come_at_different_times(name, rank, size):
    native, draw = getattr(hvd, name), random.Random(name)
    for index in range(30):
        uneven = name in ("allgather", "alltoall") and draw.random() < 0.5
        shape = size * (draw.choice([0, 1, 3, 700]) + uneven * rank), draw.choice([1, 1, 5])
        own = data.sample(rank, shape, draw.choice([torch.float32, torch.int64]), index)
        expected = native.__wrapped__(own.clone(), **CALLS[name])
        time.sleep(0.001 * (rank == draw.randrange(2 * size)))
        way = native.__wrapped__ if rank == draw.randrange(2 * size) else native
        result = way(own, **CALLS[name])
        assert (result is own) == name.endswith("_")
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_tensors_whose_memory_is_not_their_values(rank, size):
    hvd.allreduce(torch.ones(1), op=hvd.Min)  # the first of a kind goes the general way
    negated = torch.tensor([1j * (rank + 1)]).conj().imag
    assert negated.is_neg()
    assert hvd.allreduce(negated, op=hvd.Min).item() == -size
    assert hvd.allreduce(torch.tensor([1j]).conj()).item() == pytest.approx(-1j)
    assert hvd.allreduce(torch.ones(1, requires_grad=True)).requires_grad


@pytest.mark.several_ranks
def test_a_small_mismatch_names_the_users_line_and_leaves_the_tensor(rank, size):
    for _ in range(20):
        own = torch.ones(1 + (rank == 0))
        peers.meet()
        with pytest.raises(hvd.MismatchError, match=r"float32 \[2\] +test_shortcuts.py:"):
            hvd.allreduce_(own, op=hvd.Sum)
        assert own.max() == 1
        assert hvd.allreduce_(torch.ones(1), op=hvd.Sum) == size


def test_they_pass_for_functions():
    assert pickle.loads(pickle.dumps(hvd.allreduce_)) is hvd.allreduce_
    assert weakref.ref(hvd.allreduce)() is hvd.allreduce
    assert inspect.isroutine(hvd.allgather) and "first dimension" in hvd.allgather.__doc__
    with pytest.raises(TypeError, match="root_rank"):
        hvd.broadcast(torch.ones(1))
    with pytest.raises(TypeError, match="op"):
        hvd.allgather(torch.ones(1), op=hvd.Sum)
    with pytest.raises(ValueError, match="unknown algorithm"):
        hvd.allreduce(torch.ones(1), algorithm="star")
