"""What the collectives need from an array library, and which library an array belongs to."""

import functools
import importlib.util
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from rondel import _core

Array = Any


class ArrayAdapter(Hashable, Protocol):
    """A dense array has `shape` and `dtype`, and its elements lie in order, with no gaps."""

    def dense(self, array: Array, writes: bool) -> Array:
        """The array itself if it is dense, or else a copy. Raises if it cannot be used."""

    def address(self, dense: Array) -> int: ...

    def stream(self, *dense: Array, like: _core.Stream | None = None) -> _core.Stream | None:
        """The current stream of their GPU, which is about to use them; `None` on the host.

        With an earlier answer as `like`, it works after `shutdown()` too.
        """

    def element(self, dtype: Hashable) -> tuple[str, int]:
        """The dtype's name, such as "float32", and its size in bytes."""

    def empty(self, like: Array, shape: Sequence[int] | None) -> Array:
        """A new dense array with the dtype and device of a dense one, and by default its shape."""

    def copy(self, dense: Array) -> Array: ...

    def counts(self, values: list[int], like: object) -> Array:
        """An int32 array on the host, or for torch on the device of `like` if that is a tensor."""

    def store(self, array: Array, dense: Array) -> None:
        """Writes a copy that `dense` made back into its array."""

    def result(self, array: Array, dense: Array) -> Array:
        """A new dense array as the caller, who passed `array`, should get it."""


# By the package of an array's class. Each module is imported when its first array is seen.
_MODULES = {
    "numpy": "rondel._arrays.numpy_adapter",
    "cupy": "rondel._arrays.cupy_adapter",
    "torch": "rondel.torch._comm.tensors",
}


_DLPACK_CUDA = 2, 13  # device types: plain and managed


def adapter_of(array: Array) -> ArrayAdapter:
    if library := _library_of_class(array.__class__):
        return library
    on_gpu = array.__dlpack_device__()[0] in _DLPACK_CUDA
    if on_gpu and importlib.util.find_spec("cupy") is None:
        raise ValueError(
            f"Rondel reads a {type(array).__name__} on a GPU through CuPy. Install it with the "
            "extra cuda12 or cuda13."
        )
    return importlib.import_module(
        "rondel._arrays.cupy_adapter" if on_gpu else "rondel._arrays.numpy_adapter"
    ).DLPACK


def as_foreign(array: Array, dense: Array) -> Array:
    """`dense` as an array of `array`'s library, if that has `from_dlpack`."""
    if hasattr(array, "__array_namespace__"):
        library = array.__array_namespace__()
    else:
        library = sys.modules.get(type(array).__module__.partition(".")[0])
    return library.from_dlpack(dense) if hasattr(library, "from_dlpack") else dense


@functools.lru_cache(64)
def _library_of_class(kind: type) -> ArrayAdapter | None:
    """`None` for a class that is known only to speak DLPack."""
    for base in kind.__mro__:
        if module := _MODULES.get(base.__module__.partition(".")[0]):
            return importlib.import_module(module).ADAPTER
    if hasattr(kind, "__dlpack__"):
        return None
    raise TypeError(
        f"expected an array, such as NumPy's or another with __dlpack__, but got {kind.__name__}. "
        "Wrap numbers and lists in numpy.asarray; send other objects with broadcast_object."
    )


def refuse_overlap(shape: Sequence[int], strides: Sequence[int]) -> None:
    if 0 not in shape and any(n > 1 and not step for n, step in zip(shape, strides, strict=True)):
        raise ValueError(
            "cannot write in place into a broadcast or expanded view, whose elements share memory. "
            "Copy it first, or use the call without the final underscore."
        )
