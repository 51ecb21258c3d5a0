"""A job that runs for weeks must not grow."""

import ctypes
import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
from harness import peers, training

import rondel
import rondel.torch as hvd

pytestmark = pytest.mark.layouts("openmpi-2-shm", "openmpi-2-mpi", "store-5-tcp")

MEBIBYTE = 1 << 20
PR_SET_THP_DISABLE, PR_GET_THP_DISABLE = 41, 42


@pytest.fixture(autouse=True)
def no_huge_pages():
    """The kernel would fill the gaps that earlier cases left in huge pages, at any time."""

    def prctl(option, value=0):
        return ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    before = prctl(PR_GET_THP_DISABLE)
    assert prctl(PR_SET_THP_DISABLE, 1) == 0
    yield
    prctl(PR_SET_THP_DISABLE, before & 1)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.gpu(None)
@pytest.mark.parametrize("pairs", [10_000, pytest.param(100_000, marks=pytest.mark.thorough)])
def test_new_names_and_lengths_take_no_memory(xp, pairs, size):
    array = xp.ones(3000, "float32")

    def calls(indices):
        for index in indices:
            name = f"{index:01000}"  # Long, so that keeping the names would show.
            rondel.allreduce_(array[: index % 3001], name=name)
            rondel.synchronize(rondel.allreduce_async(array[: index % 3001], name=f"async {name}"))

    calls(range(100_000, 103_001))
    before = resident_bytes()
    calls(range(pairs // (size - 1)))  # Ranks that share a core take turns.
    assert resident_bytes() - before < 2 * MEBIBYTE


@pytest.mark.gpu(None)
def test_nothing_holds_a_tensor_after_its_call(api):
    array = api.array(torch.ones(9001, device="cpu"))
    results = [api.allreduce(array), api.synchronize(api.allgather_async(array))]
    api.synchronize(api.allreduce_async_(array))
    references = [weakref.ref(each) for each in (array, *results)]
    del array, results
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.gpu(None)
@pytest.mark.several_ranks
@pytest.mark.parametrize("cycles", [5, pytest.param(100, marks=pytest.mark.thorough)])
def test_shutdown_gives_back_threads_files_and_shared_memory(restart, cycles):
    def held():
        restart()
        hvd.synchronize(hvd.allreduce_async(torch.ones(100_000)))
        if hvd.rank() < 2:
            (hvd.recv if hvd.rank() else hvd.send)(torch.ones(3), 1 - hvd.rank())
        hvd.add_process_set([0])
        peers.meet()
        segments = Path("/proc/self/maps").read_text().count("memfd:")
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), segments

    for _ in range(10):
        before = held()
    memory = resident_bytes()
    for _ in range(cycles):
        after = held()
    assert after == before
    assert resident_bytes() - memory < 2 * MEBIBYTE


@pytest.mark.layouts("openmpi-2-shm")
def test_training_keeps_no_old_gradients(run):
    model = training.network(width=300)
    optimizer = run.wrap(model, training.sgd(model.parameters()))
    run.steps(model, optimizer)
    gradients = [weakref.ref(parameter.grad) for parameter in model.parameters()]
    optimizer.zero_grad()
    assert [reference() for reference in gradients] == [None] * len(gradients)
