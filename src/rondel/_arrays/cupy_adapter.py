"""These adapters serve CuPy's arrays, and any GPU array with DLPack. Calls use CuPy's stream."""

from collections.abc import Sequence

import cupy

from rondel import _core
from rondel._arrays.adapter import Array, as_foreign, refuse_overlap
from rondel._arrays.numpy_adapter import NumPy
from rondel._runtime import gpu


class CuPy:
    element = staticmethod(NumPy.element)
    counts = staticmethod(NumPy.counts)

    def dense(self, array: Array, *, writes: bool) -> Array:
        if array.flags.c_contiguous and array.data.ptr % min(array.itemsize, 8) == 0:
            return array
        if writes:
            refuse_overlap(array.shape, array.strides)
        with array.device:
            return array.copy(order="C")

    def address(self, dense: Array) -> int:
        return dense.data.ptr

    def stream(self, *dense: Array, like: _core.Stream | None = None) -> _core.Stream:
        # CuPy gives freed memory back to the stream that allocated it, which need not be the
        # current stream. So the core keeps the arrays until the GPU is done with them.
        ordinal = dense[0].device.id
        address = cupy.cuda.get_current_stream(ordinal).ptr
        return (like or gpu.attach(ordinal)).stream(address, guards_memory=False)

    def empty(self, like: Array, shape: Sequence[int] | None) -> Array:
        with like.device:
            return cupy.empty(like.shape if shape is None else shape, like.dtype)

    def copy(self, dense: Array) -> Array:
        with dense.device:
            return dense.copy(order="C")

    def store(self, array: Array, dense: Array) -> None:
        with array.device:
            cupy.copyto(array, dense)

    def result(self, array: Array, dense: Array) -> Array:
        return dense


class DLPack(CuPy):
    result = staticmethod(as_foreign)

    def dense(self, array: Array, *, writes: bool) -> Array:
        return super().dense(cupy.from_dlpack(array), writes=writes)

    def store(self, array: Array, dense: Array) -> None:
        super().store(cupy.from_dlpack(array), dense)


ADAPTER = CuPy()
DLPACK = DLPack()


def select_gpu() -> Array:
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError:
        count = 0
    device = cupy.cuda.Device(gpu.local_ordinal(count, "CuPy"))
    device.use()
    return device
