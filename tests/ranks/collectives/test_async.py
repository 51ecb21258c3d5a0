"""Handles, names in any order, and calls from several threads."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import data, peers

import rondel.torch as hvd

LENGTHS = (1, 40_001, 0, 37, 2049, 5)


def start(index, device):
    """Begin the named call with this index. The function returned waits for it and checks it."""
    rank, size, name = hvd.rank(), hvd.size(), f"call {index}"
    inputs = data.samples(size, LENGTHS[index % len(LENGTHS)], seed=index)
    tensor = inputs[rank].to(device, copy=True)
    kind = index % 5
    if kind == 0:
        handle = hvd.allgather_async(tensor, name)
        return lambda: data.assert_equal(hvd.synchronize(handle), torch.cat(inputs), name)
    if kind == 1:
        handle = hvd.broadcast_async_(tensor, index % size, name)
        return lambda: data.assert_equal(hvd.synchronize(handle), inputs[index % size], name)
    if kind == 2:
        handle = hvd.reducescatter_async(tensor, name=name)
        inputs = [each[data.share(len(each), rank, size)] for each in inputs]
    else:
        handle = hvd.allreduce_async_(tensor, name=name)
    return lambda: data.assert_reduced(hvd.synchronize(handle), inputs, hvd.Average, name)


def test_a_handle_gives_its_result_once(api, rank, size):
    inputs = data.samples(size, 37)
    handle = api.allreduce_async(api.array(inputs[rank]))
    assert isinstance(handle, int)
    assert peers.wait_until(lambda: api.poll(handle))
    assert api.poll(handle) is True
    data.assert_reduced(api.synchronize(handle), inputs, api.Average)
    assert api.synchronize(handle) is None
    with pytest.raises(ValueError, match="handle"):
        api.poll(handle)


@pytest.mark.several_ranks
def test_a_call_returns_before_the_other_ranks_have_made_theirs(api, rank, size):
    inputs = data.samples(size, 37)
    if rank == 0:
        handle = api.allreduce_async(api.array(inputs[rank]))
        assert api.poll(handle) is False
    peers.meet()
    if rank != 0:
        handle = api.allreduce_async(api.array(inputs[rank]))
    data.assert_reduced(api.synchronize(handle), inputs, api.Average)


def test_a_call_finishes_while_its_rank_does_something_else(rank, size, device):
    inputs = data.samples(size, 300_001)
    handle = hvd.allreduce_async(inputs[rank].to(device))
    if rank == 0:
        peers.meet()
    result = hvd.synchronize(handle)
    if rank != 0:
        peers.meet()
    data.assert_reduced(result, inputs, hvd.Average)


def test_unnamed_calls_match_in_order(rank, size, device, counted):
    inputs = [data.samples(size, 37, seed=seed) for seed in range(100)]
    with counted() as counts:
        handles = [hvd.allreduce_async(each[rank].to(device)) for each in inputs]
        assert hvd.allreduce(torch.tensor(rank), op=hvd.Max) == size - 1
        for index in random.Random(rank).sample(range(100), 100):
            data.assert_reduced(hvd.synchronize(handles[index]), inputs[index], hvd.Average)
    assert counts["negotiations"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_named_calls_come_in_any_order(seed, rank, device):
    order = random.Random(100 * seed + rank)
    checks = [start(index, device) for index in order.sample(range(30), 30)]
    for check in order.sample(checks, 30):
        check()


def test_calls_alike_in_all_but_name_are_not_confused(rank, size):
    names = ["first", "second"][:: -1 if rank % 2 else 1]
    value = {"first": 1, "second": 1000}
    handles = {
        name: hvd.allreduce_async(torch.tensor(value[name] * (rank + 1)), name=name, op=hvd.Sum)
        for name in names
    }
    for name in names:
        assert hvd.synchronize(handles[name]) == value[name] * sum(range(size + 1))


def test_the_order_of_calls_does_not_change_the_bits(rank, device):
    tensors = [data.sample(rank, n, seed=seed).to(device) for seed, n in enumerate(LENGTHS)]
    in_order = [hvd.allreduce(tensor) for tensor in tensors]
    order = random.Random(rank).sample(range(len(tensors)), len(tensors))
    handles = {index: hvd.allreduce_async(tensors[index], name=str(index)) for index in order}
    for index, handle in handles.items():
        data.assert_equal(hvd.synchronize(handle), in_order[index])


def test_a_blocking_call_overtakes_one_that_others_have_not_made(rank, size, device):
    if rank == size - 1:
        check = start(3, device)
    for value in range(3):
        assert hvd.allreduce(torch.tensor(rank + value), op=hvd.Min) == value
    if rank != size - 1:
        check = start(3, device)
    check()


def test_one_name_serves_different_collectives_at_once(rank, size):
    tensor = torch.tensor([rank])
    reduced = hvd.allreduce_async(tensor, name="same", op=hvd.Max)
    gathered = hvd.allgather_async(tensor, name="same")
    assert hvd.synchronize(gathered).tolist() == list(range(size))
    assert hvd.synchronize(reduced).tolist() == [size - 1]


def test_a_name_is_taken_until_its_handle_is_synchronized(api, rank, size):
    inputs = data.samples(size, 37)
    handle = api.allreduce_async(api.array(inputs[rank]), name="taken")
    with pytest.raises(ValueError, match="taken"):
        api.allreduce_async(api.array(inputs[rank]), name="taken")
    data.assert_reduced(api.synchronize(handle), inputs, api.Average)
    shorter = [each[:5] for each in inputs]
    data.assert_reduced(api.allreduce(api.array(shorter[rank]), name="taken"), shorter, api.Average)


def test_a_barrier_frees_the_names_before_it(rank, size):
    tensors = [torch.tensor([rank + value]) for value in range(2)]
    for tensor in tensors:
        hvd.allreduce_async_(tensor, name="never awaited", op=hvd.Max)
        hvd.barrier()
    assert [tensor.item() for tensor in tensors] == [size - 1, size]


def test_an_input_may_be_dropped_while_in_flight(api, rank, size):
    inputs = data.samples(size, 100_001)
    if rank != 0:
        peers.meet()
    handle = api.allreduce_async(api.array(inputs[rank]))
    gc.collect(0)
    litter = [api.array(torch.zeros_like(inputs[rank])) for _ in range(4)]
    if rank == 0:
        peers.meet()
    data.assert_reduced(api.synchronize(handle), inputs, api.Average)
    assert not any(array.any() for array in litter)


def test_threads_make_named_calls_at_once(rank, size, device):
    def work(thread):
        for index in range(thread, 24, 4):
            start(index, device)()
            value = torch.tensor([100 * index + rank], device=device)
            assert hvd.allreduce(value, name=f"thread {thread}", op=hvd.Min) == 100 * index

    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(work, (thread + rank) % 4) for thread in range(4)]:
            future.result()


def test_another_thread_may_wait_for_a_handle(device):
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(start(index, device)) for index in range(6)]:
            future.result()
