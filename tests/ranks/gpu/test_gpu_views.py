"""The way that JAX's and TensorFlow's arrays take to a GPU, with CuPy's arrays in their place."""

import ctypes
import importlib

import numpy as np
import pytest
from harness.layouts import GPUS

import rondel
from rondel import _core
from rondel._arrays import views
from rondel._functional.call import Call

pytestmark = [pytest.mark.layouts(*GPUS), pytest.mark.gpu("standin", "cuda")]

NAME = b"dltensor"
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)


@pytest.fixture
def cupy():
    rondel.select_gpu()
    return importlib.import_module("cupy")


def view_of(cupy, array, stream):
    shape = np.array(array.shape, np.int64)
    # These are DLPack's fields: the data, CUDA and its ordinal, the rank and float32, the shape.
    words = [array.data.ptr, 2 | array.device.id << 32, len(shape) | 0x12002 << 32]
    tensor = np.array([*words, shape.ctypes.data, 0, 0], np.uint64)

    def allocate(like, new_shape):
        return view_of(cupy, cupy.empty(new_shape, np.float32), stream)

    capsule = new_capsule(tensor.ctypes.data, NAME, None)
    return views.View(array, capsule, ("float32", 4), allocate, stream)


def call(kind, **options):
    return Call(getattr(_core.Kind, kind), rondel.global_process_set, **options)


def test_calls_follow_the_frameworks_stream(cupy, rank, size):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        own = [
            view_of(cupy, cupy.array(np.full(n, rank, np.float32)), stream.ptr) for n in (9001, 3)
        ]
        call("ALLREDUCE").run(own, own)
        (gathered,) = call("ALLGATHER", equal_rows=True).run(own[1:])
        checksum, total = views.checksum(own[0]), np.full(9001, sum(range(size)), np.float32)
        assert checksum == _core.checksum(total.ctypes.data, total.nbytes)
        assert cupy.asnumpy(gathered.array).tolist() == [total[0]] * 3 * size


def test_with_no_stream_the_results_are_ready_on_return(cupy, rank, size):
    array = cupy.array(np.full((rank + 1, 2), rank, np.float32))
    cupy.cuda.get_current_stream().synchronize()
    (gathered,) = views.finish(call("ALLGATHER").run([view_of(cupy, array, None)]))
    (last,) = views.finish(
        call("BROADCAST", root_rank=size - 1).run([view_of(cupy, gathered[rank : rank + 1], None)])
    )
    rows = [r for r in range(size) for _ in range(r + 1)]
    with cupy.cuda.Stream(non_blocking=True):
        assert cupy.asnumpy(gathered)[:, 0].tolist() == rows
        assert cupy.asnumpy(last).tolist() == [[rows[size - 1]] * 2]
