"""Views of the memory of JAX's and TensorFlow's arrays, which they give out through DLPack."""

import math
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from rondel import _core
from rondel._arrays.adapter import Array
from rondel._arrays.numpy_adapter import NumPy
from rondel._runtime import gpu

Allocate = Callable[["View", tuple[int, ...]], "View"]


class View:
    """The memory of a dense `array`, whose `dtype` is a name with a size in bytes.

    On a GPU, `stream` is the framework's stream. Where the framework shows none, the array must be
    ready, and `finish` waits for the results. `allocate` makes a new array like a given one.
    """

    __slots__ = "_capsule", "address", "allocate", "array", "dtype", "ordinal", "shape", "stream"

    def __init__(
        self,
        array: Array,
        capsule: object,
        dtype: tuple[str, int],
        allocate: Allocate,
        stream: int | None = None,
    ) -> None:
        self.array, self._capsule, self.dtype = array, capsule, dtype
        self.address, self.ordinal = _core.read_dlpack(capsule)
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.allocate, self.stream = allocate, stream

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype[1]


class Views:
    counts = staticmethod(NumPy.counts)

    def dense(self, array: View, *, writes: bool) -> View:
        return array

    def address(self, dense: View) -> int:
        return dense.address

    def stream(self, *dense: View, like: _core.Stream | None = None) -> _core.Stream | None:
        ordinal, address = dense[0].ordinal, dense[0].stream
        if ordinal is None:
            return None
        return (like or gpu.attach(ordinal)).stream(address or 0, guards_memory=address is not None)

    def element(self, dtype: tuple[str, int]) -> tuple[str, int]:
        return dtype

    def empty(self, like: View, shape: Sequence[int] | None) -> View:
        new = like.allocate(like, like.shape if shape is None else tuple(shape))
        if new.ordinal != like.ordinal:
            raise ValueError(f"the framework cannot allocate {like.dtype[0]} on the input's device")
        return new

    def copy(self, dense: View) -> NoReturn:
        raise TypeError("a view's array is immutable, so no call works on a copy of it")

    def store(self, array: View, dense: View) -> NoReturn:
        self.copy(dense)

    def result(self, array: View, dense: View) -> View:
        return dense


ADAPTER = Views()


def finish(results: Sequence[View]) -> list[Array]:
    """Return the views' arrays, once a framework that shows no stream may read them."""
    unordered = next((v for v in results if v.ordinal is not None and v.stream is None), None)
    if unordered and (stream := ADAPTER.stream(unordered)):
        stream.synchronize()
    return [view.array for view in results]


def checksum(view: View) -> int:
    """Return the checksum of the view's bytes. For a GPU, the host waits for a copy of them."""
    if (stream := ADAPTER.stream(view)) is None:
        return _core.checksum(view.address, view.nbytes)
    copy = np.empty(view.nbytes, np.uint8)
    stream.download(copy.ctypes.data, view.address, view.nbytes)
    stream.synchronize()
    return _core.checksum(copy.ctypes.data, view.nbytes)
