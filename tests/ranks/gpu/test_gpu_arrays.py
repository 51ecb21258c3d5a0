"""CuPy's arrays: the collectives, and their order among streams."""

import contextlib
import gc
import importlib

import numpy as np
import pytest
import standin
import torch
from harness import data, peers
from harness.layouts import GPUS

import rondel
from rondel._settings import ALGORITHMS

pytestmark = [pytest.mark.layouts(*GPUS), pytest.mark.gpu("standin", "cuda")]

LENGTH = 100_003


@pytest.fixture
def cupy():
    rondel.select_gpu()
    module = importlib.import_module("cupy")
    # Connecting and loading kernels may wait for the GPU, so they come before a stream is held up.
    for algorithm in ALGORITHMS:
        module.asnumpy(rondel.allreduce(module.array(np.ones(LENGTH)), algorithm=algorithm))
    square = module.array(np.ones((rondel.size(), 3001), np.float32))
    module.asnumpy(rondel.allgather(rondel.reducescatter(rondel.broadcast(square, 0))))
    return module


@pytest.fixture
def held_up(layout):
    """Holds a stream up: on the stand-in until the block ends, and on a real GPU for a second."""

    @contextlib.contextmanager
    def hold(stream):
        if layout.gpu == "cuda":
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(2_000_000_000)
            yield
            return
        standin.calls().close_gate(stream.ptr)
        try:
            yield
        finally:
            standin.calls().open_gate()

    return hold


@pytest.fixture
def read(cupy):
    return lambda array: torch.from_numpy(cupy.asnumpy(array))


def require_nccl(layout):
    if layout.transport != "nccl" and layout.ranks > 1:
        pytest.skip("staging needs the data on the host")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_type_and_reduction(cupy, read, algorithm, rank, size):
    for dtype in (dtype for dtype in data.DTYPES if dtype is not torch.bfloat16):
        inputs = data.samples(size, 301, dtype)
        for op in data.reductions(dtype):
            result = rondel.allreduce(cupy.array(inputs[rank].numpy()), op=op, algorithm=algorithm)
            assert isinstance(result, cupy.ndarray)
            data.assert_reduced(read(result), inputs, op, str(dtype))


@pytest.mark.parametrize("algorithm", ["ring", "tree", "doubling", "direct", "hierarchical"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=data.name_of)
def test_rondels_own_algorithms_give_the_bits_of_the_cpu(cupy, read, algorithm, dtype, rank):
    values = data.sample(rank, LENGTH, dtype).numpy()
    options = {"algorithm": algorithm, "prescale_factor": 0.3}
    on_gpu = rondel.allreduce(cupy.array(values), **options)
    data.assert_equal(read(on_gpu), rondel.allreduce(values, **options))


@pytest.mark.parametrize("algorithm", ["ring", "tree", "vendor"])
def test_more_than_a_pipeline_holds(cupy, read, algorithm, rank, size):
    row = torch.arange(1009, dtype=torch.int64, device="cpu")
    repeats = size * (17 << 20) // row.nbytes
    array = cupy.array((row * (rank + 1)).repeat(repeats).numpy())
    rondel.allreduce_(array, op=rondel.Sum, algorithm=algorithm)
    assert (read(array).view(repeats, -1) == row * sum(range(size + 1))).all()


@pytest.mark.parametrize(
    "rows", [lambda rank, size: 2 * size, lambda rank, size: 3 * rank], ids=["equal", "unequal"]
)
def test_the_other_collectives(cupy, read, rows, rank, size):
    parts = [data.sample(r, (rows(r, size), 9001)) for r in range(size)]
    data.assert_equal(read(rondel.allgather(cupy.array(parts[rank].numpy()))), torch.cat(parts))

    inputs = data.samples(size, (rows(size - 1, size) + (rows(0, size) == 0), 9001))
    array = cupy.array(inputs[rank].numpy())
    data.assert_equal(read(rondel.broadcast(array, size - 1)), inputs[-1])
    share = [tensor[data.share(len(tensor), rank, size)] for tensor in inputs]
    for op in rondel.Sum, rondel.Average:
        data.assert_reduced(read(rondel.reducescatter(array, op=op)), share, op)
    data.assert_equal(read(array), inputs[rank], "the input")


@pytest.mark.parametrize(
    "cut",
    [lambda a: a.T, lambda a: a[1:, ::2], lambda a: a[1:]],
    ids=["transposed", "gaps", "offset"],
)
def test_views_in_place(cupy, read, cut, rank, size):
    bases = data.samples(size, (5, 7))
    base = cupy.array(bases[rank].numpy())
    rondel.synchronize(rondel.allreduce_async_(cut(base), op=rondel.Max))
    cut(expected := bases[rank].clone()).copy_(cut(torch.stack(bases).amax(0)))
    data.assert_equal(read(base), expected)


def test_another_librarys_array_goes_through_dlpack(cupy, read, rank, size):
    inputs = data.samples(size, (4, 3))
    array = cupy.array(inputs[rank].numpy())

    class Foreign:
        __dlpack__, __dlpack_device__ = array.T.__dlpack__, array.__dlpack_device__

    rondel.allreduce_(Foreign(), op=rondel.Sum)
    data.assert_reduced(read(array), inputs, rondel.Sum)


@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_it_follows_the_current_stream(cupy, read, algorithm, rank, size):
    inputs = data.samples(size, LENGTH)
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.array(inputs[rank].numpy())
        handle = rondel.allreduce_async(array, algorithm=algorithm)
    with cupy.cuda.Stream(non_blocking=True):
        data.assert_reduced(read(rondel.synchronize(handle)), inputs, rondel.Average)


@pytest.mark.parametrize("algorithm", ["auto", "ring", "tree"])
def test_calls_return_while_the_gpu_is_still_behind(
    cupy, read, held_up, layout, algorithm, rank, size
):
    require_nccl(layout)
    inputs = data.samples(size, (size, 3001))
    source = cupy.array(inputs[rank].numpy())
    cupy.asnumpy(source.copy())
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with held_up(stream):
            array = source.copy()
            rondel.allreduce_(array, op=rondel.Max, algorithm=algorithm)
            gathered = rondel.allgather(rondel.reducescatter(rondel.broadcast(array, 0)))
            handle = rondel.allreduce_async(gathered, op=rondel.Min)
            rondel.barrier()
            assert not rondel.poll(handle)
        assert peers.wait_until(lambda: rondel.poll(handle))
        torch.testing.assert_close(read(rondel.synchronize(handle)), torch.stack(inputs).amax(0))


def test_the_last_copy_is_awaited_on_whichever_stream_synchronizes(cupy, read, rank, size):
    inputs = data.samples(size, LENGTH)
    strided = cupy.array(np.repeat(inputs[rank].numpy(), 2))[::2]
    handle = rondel.allreduce_async_(strided)
    with cupy.cuda.Stream(non_blocking=True):
        rondel.barrier()  # queues the copy back into the view
    with cupy.cuda.Stream(non_blocking=True):
        data.assert_reduced(read(rondel.synchronize(handle)), inputs, rondel.Average)


def test_an_array_of_another_stream_may_be_dropped_at_once(cupy, read, held_up, layout, rank, size):
    require_nccl(layout)
    inputs = data.samples(size, LENGTH)
    maker, user = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with maker:
        array, zeros = cupy.array(inputs[rank].numpy()), np.zeros(LENGTH, np.float32)
        maker.synchronize()
    with held_up(user):
        with user:
            result = rondel.allreduce(array)
        del array
        gc.collect(0)
        with maker:  # which would take the memory again
            cupy.asnumpy(cupy.array(zeros))
    with user:
        data.assert_reduced(read(result), inputs, rondel.Average)


def test_a_call_may_be_synchronized_after_shutdown(cupy, read, restart, rank, size):
    inputs = data.samples(size, 37)
    handle = rondel.allreduce_async(cupy.array(inputs[rank].numpy()))
    rondel.shutdown()
    data.assert_reduced(read(rondel.synchronize(handle)), inputs, rondel.Average)


@pytest.mark.several_ranks
def test_a_gpu_on_some_ranks_only_is_a_mismatch(cupy, read, rank, size):
    values = np.ones(5, np.float32)
    with pytest.raises(rondel.MismatchError, match=r"(?s)rank 0 .* on the CPU.* on a GPU"):
        rondel.allreduce(cupy.array(values) if rank else values)
    assert read(rondel.allreduce(cupy.array(values), op=rondel.Sum)).tolist() == [size] * 5


@pytest.mark.several_ranks
def test_data_takes_the_route_that_was_asked_for(cupy, counted, layout):
    array, over_nccl = cupy.array(np.ones(LENGTH, np.float32)), layout.transport == "nccl"
    with counted() as ring:
        rondel.allreduce(array, algorithm="ring")
    with counted() as auto:
        rondel.allreduce(array)
    way = "network" if layout.transport in ("mpi", "tcp") else layout.transport
    assert ring[f"{way}_bytes"] >= 4 * LENGTH - 1024
    assert (ring["over_nccl"], ring["staged"], auto["vendor"]) == (
        over_nccl,
        not over_nccl,
        over_nccl,
    )
    assert ("over NCCL" if over_nccl else "through host memory") in rondel.describe()


@pytest.mark.gpu("standin")
def test_no_memory_of_the_gpu_is_left_behind(cupy, rank):
    def allocated():
        array = cupy.array(np.ones((rank + 1, 9001), np.int32))
        for algorithm in ALGORITHMS:
            rondel.allreduce(array[0], algorithm=algorithm)
        cupy.asnumpy(rondel.allgather(array))
        cupy.asnumpy(rondel.allreduce(array[0, :1], op=rondel.Max))
        rondel.barrier()
        cupy.cuda.get_current_stream().synchronize()
        return standin.calls().allocated_bytes()

    assert allocated() == allocated() == allocated()


@pytest.mark.gpu("standin")
@pytest.mark.several_ranks
def test_staging_moves_mebibytes_with_each_kernel(cupy, read, layout, rank, size):
    if layout.transport == "nccl":
        pytest.skip("nothing is staged")
    gpu, count = standin.calls(), size * (3 << 20) + 5
    array = cupy.array(np.full(count, rank + 1, np.float32))
    rondel.allreduce_(array, op=rondel.Max, algorithm="ring")
    launches, allocations = gpu.count(b"launches"), gpu.count(b"allocations")
    rondel.allreduce_(array, op=rondel.Sum, algorithm="ring")
    assert (read(array) == size * size).all()
    crossings = 4 * array.nbytes * (size - 1) / size  # over the bus, both ways and in both halves
    assert crossings / (gpu.count(b"launches") - launches) > 2 << 20
    assert gpu.count(b"allocations") == allocations
