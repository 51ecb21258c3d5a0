"""Arrays from `empty` lie in memory that the ranks of a host share."""

import gc
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import data, peers

import rondel
import rondel.torch as hvd
from rondel._runtime import world
from rondel._settings import ALGORITHMS

pytestmark = pytest.mark.gpu(None)
LENGTH = 150_001


def shared(tensor):
    return hvd.empty(tensor.shape, tensor.dtype).copy_(tensor)


def is_one_host():
    return world.current().groups.shares_memory and hvd.local_size() == hvd.size() > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16], ids=data.name_of)
def test_an_allreduce_has_the_bits_that_other_memory_gives(rank, size, counted, dtype):
    inputs = data.samples(size, (LENGTH,), dtype)
    own, out = shared(inputs[rank]), shared(inputs[rank])
    for op in hvd.Average, hvd.Sum, hvd.Max:
        for algorithm in ALGORITHMS:
            options = {"op": op, "algorithm": algorithm}
            expected = hvd.allreduce(inputs[rank], **options)
            data.assert_equal(hvd.allreduce(own.copy_(inputs[rank]), **options), expected)
            data.assert_equal(hvd.allreduce(own, out=out.zero_(), **options), expected)
            data.assert_equal(own, inputs[rank])
            data.assert_equal(hvd.allreduce_(own, **options), expected)
        data.assert_reduced(own, inputs, op)
    with counted() as counts:
        hvd.allreduce_(own, op=hvd.Sum)
    assert counts["in_windows"] == is_one_host()


def test_views_that_differ_between_ranks_and_ranks_with_plain_memory(rank, size):
    first, second = hvd.empty(2 * LENGTH + rank), hvd.empty(LENGTH)
    places = [first[:LENGTH], first[1 : LENGTH + 1], first[-LENGTH:], second, torch.empty(LENGTH)]
    for seed in range(12):
        inputs = data.samples(size, (LENGTH,), seed=seed)
        tensor = random.Random(seed if seed % 3 == 0 else f"{seed} {rank}").choice(places)
        factors = {"prescale_factor": 1 + seed % 2, "postscale_factor": 1 + seed % 4}
        expected = hvd.allreduce(inputs[rank], **factors)
        data.assert_equal(hvd.allreduce_(tensor.copy_(inputs[rank]), **factors), expected)


def test_the_other_collectives(rank, size):
    inputs = data.samples(size, (size * 20_000,))
    own, whole = shared(inputs[rank]), hvd.empty(size * len(inputs[0]))
    data.assert_equal(hvd.allgather(own, out=whole), torch.cat(inputs))
    data.assert_equal(hvd.alltoall(own), torch.cat([each.chunk(size)[rank] for each in inputs]))
    data.assert_reduced(hvd.reducescatter(own), [x.chunk(size)[rank] for x in inputs], hvd.Average)
    halves = hvd.grouped_allreduce_(list(shared(inputs[rank]).chunk(2)), op=hvd.Sum)
    data.assert_reduced(torch.cat(halves), inputs, hvd.Sum)
    if size > 1:
        sending = hvd.send_async(own, (rank + 1) % size)
        data.assert_equal(hvd.recv(whole[: len(own)], (rank - 1) % size), inputs[rank - 1])
        hvd.synchronize(sending)
    data.assert_equal(hvd.broadcast_(own, size - 1), inputs[-1])


@pytest.mark.several_ranks
def test_a_call_returns_only_once_no_peer_needs_the_data(rank, size):
    own, whole = hvd.empty(LENGTH), torch.empty(size, LENGTH)
    for step in range(30):
        hvd.allgather(own.fill_(step * size + rank), out=whole.view(-1))
        total = hvd.allreduce_(own.fill_(step), op=hvd.Sum).clone()
        own.fill_(-1)
        assert total.eq(step * size).all()
        assert whole.eq(step * size + torch.arange(size)[:, None]).all()


@pytest.mark.several_ranks
def test_a_process_set_and_a_rank_that_has_joined(rank, size, added):
    inputs = data.samples(size, (LENGTH,))
    own, members = shared(inputs[rank]), sorted({max(size - 3, 0), size - 1})
    ranks = added(members)
    if rank in members:
        hvd.allreduce_(own, process_set=ranks)
        data.assert_reduced(own, [inputs[member] for member in members], hvd.Average)
    hvd.barrier()
    if rank:
        data.assert_reduced(
            hvd.allreduce_(own.copy_(inputs[rank]), op=hvd.Sum), inputs[1:], hvd.Sum
        )
    hvd.join()


def test_the_results_are_ordinary_arrays(rank, size):
    tensor, array = hvd.empty((2, 3)), rondel.empty([2, 3], np.int32)
    assert type(tensor) is torch.Tensor and tensor.is_contiguous() and tensor.dtype == torch.float32
    assert type(array) is np.ndarray and array.flags.writeable and array.shape == (2, 3)
    assert hvd.empty(()).shape == () and rondel.empty(rank).shape == (rank,)
    assert hvd.empty((0, 3), torch.bool).shape == (0, 3)
    (weight := torch.nn.Parameter(tensor.fill_(2))).square().sum().backward()
    assert weight.grad.eq(4).all()
    large = rondel.empty(LENGTH)
    large[:] = rank
    assert set(rondel.allreduce_(large, op=rondel.Sum)) == {sum(range(size))}


def test_bad_arguments_and_too_much_memory_are_refused():
    with pytest.raises(ValueError, match="no length may be negative"):
        hvd.empty((2, -1))
    with pytest.raises(TypeError, match="shape must be an integer or several"):
        hvd.empty(2.5)
    with pytest.raises(TypeError, match="one of torch's"):
        hvd.empty(2, np.float32)
    with pytest.raises(ValueError, match="holds pointers"):
        rondel.empty(2, object)
    if is_one_host():
        with pytest.raises(hvd.RondelError, match="more than the host's memory"):
            hvd.empty(1 << 50)


def test_memory_goes_with_the_array_and_outlives_the_world(rank, restart):
    def held():
        status = Path("/proc/self/status").read_text()
        kilobytes = int(re.findall(r"RssShmem:\s*(\d+)", status)[0])
        maps = Path("/proc/self/maps").read_text().count("memfd:rondel")
        return np.array([kilobytes >> 12, maps, len(os.listdir("/proc/self/fd"))])

    kept = hvd.empty(LENGTH).fill_(rank)
    hvd.allreduce_(hvd.empty(1 << 20).zero_())
    gc.collect()
    before = held()
    for _ in range(12):
        hvd.allreduce_(hvd.empty(1 << 20).zero_())
    peers.meet()
    assert (held() - before <= 2).all()
    restart()
    fresh = hvd.empty(LENGTH).fill_(9)
    assert hvd.allreduce_(kept, op=hvd.Max).eq(hvd.size() - 1).all() and fresh.eq(9).all()
