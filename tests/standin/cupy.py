"""As much of CuPy as Rondel and its tests use. Work is queued on the current stream."""

import os
import threading
from types import SimpleNamespace

import numpy as np

from standin import calls

_gpu = calls()
_current = threading.local()


class Device:
    current = 0

    def __init__(self, id=None):
        self.id = Device.current if id is None else id

    def use(self):
        Device.current = self.id

    def __enter__(self):
        self._before, Device.current = Device.current, self.id

    def __exit__(self, *_):
        Device.current = self._before


class Stream:
    def __init__(self, null=False, non_blocking=True):
        self.ptr = 0 if null else _gpu.new_stream(False)

    def synchronize(self):
        _gpu.synchronize(self.ptr)

    def __enter__(self):
        self._before, _current.stream = get_current_stream(), self
        return self

    def __exit__(self, *_):
        _current.stream = self._before


_DEFAULT = Stream(null=True)


def get_current_stream(device_id=-1):
    return getattr(_current, "stream", _DEFAULT)


class _Memory:
    """Like CuPy's pool, it gives memory back to the stream that it was made on."""

    def __init__(self, size):
        self.stream, self.device = get_current_stream().ptr, Device.current
        self.ptr = _gpu.allocate(size, self.stream) if size else 0

    def __del__(self, free=_gpu.free):
        if self.ptr:
            free(self.ptr, self.stream)


class ndarray:
    __module__ = "cupy"

    def __init__(self, memory, outline, offset=0):
        """`outline` is an array on the host with the same strides, whose values are never used."""
        self._memory, self._outline = memory, outline
        self.data = SimpleNamespace(ptr=memory.ptr + offset)
        for name in ("shape", "strides", "dtype", "itemsize", "nbytes", "size", "flags"):
            setattr(self, name, getattr(outline, name))

    @property
    def device(self):
        return Device(self._memory.device)

    def _view(self, outline):
        shift = outline.ctypes.data - self._outline.ctypes.data
        return ndarray(self._memory, outline, self.data.ptr - self._memory.ptr + shift)

    def __getitem__(self, index):
        return self._view(self._outline[index])

    @property
    def T(self):
        return self._view(self._outline.T)

    def copy(self, order="C"):
        new = empty(self.shape, self.dtype)
        copyto(new, self)
        return new

    def __dlpack__(self, **_):
        return self

    def __dlpack_device__(self):
        return 2, self.device.id

    def _addresses(self):
        steps = np.indices(self.shape, sparse=True)
        offsets = sum(step * stride for step, stride in zip(steps, self.strides, strict=True))
        return np.ascontiguousarray(np.broadcast_to(self.data.ptr + offsets, self.shape), np.int64)


def empty(shape, dtype):
    outline = np.empty(shape, dtype)
    return ndarray(_Memory(outline.nbytes), outline)


def copyto(destination, source):
    assert destination.device.id == Device.current, "CuPy runs kernels on the current device"
    to, origin, stream = destination._addresses(), source._addresses(), get_current_stream().ptr
    _gpu.copy_items(to.ctypes.data, origin.ctypes.data, source.size, source.itemsize, stream)


def array(values):
    values = np.array(values, order="C")
    new = empty(values.shape, values.dtype)
    if new.nbytes:
        _gpu.upload(new.data.ptr, values.ctypes.data, new.nbytes, get_current_stream().ptr)
    return new


def from_dlpack(foreign):
    return foreign.__dlpack__(stream=get_current_stream().ptr)


def asnumpy(source):
    source = source if source.flags.c_contiguous else source.copy()
    values, stream = np.empty(source.shape, source.dtype), get_current_stream()
    if source.nbytes:
        _gpu.download(values.ctypes.data, source.data.ptr, source.nbytes, stream.ptr)
    stream.synchronize()
    return values


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=get_current_stream,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: int(os.environ.get("STANDIN_GPUS", "8")), CUDARuntimeError=OSError
    ),
)
