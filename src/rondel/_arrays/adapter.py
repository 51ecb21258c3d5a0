"""The protocol that the collectives need of an array library, and the lookup of an adapter."""

import functools
import importlib.util
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from rondel import _core

Array = Any


class ArrayAdapter(Hashable, Protocol):
    """A dense array has `shape` and `dtype`, and its elements lie in order, with no gaps."""

    def dense(self, array: Array, *, writes: bool) -> Array:
        """Return the array if it is dense, or else a copy. Raise if it cannot be used."""

    def address(self, dense: Array) -> int: ...

    def stream(self, *dense: Array, like: _core.Stream | None = None) -> _core.Stream | None:
        """Return the current stream of the arrays' GPU, which is about to use them, or `None`.

        If `like` is an earlier answer, the call works after `shutdown()` too.
        """

    def element(self, dtype: Hashable) -> tuple[str, int]:
        """Return the dtype's name, such as "float32", and its size in bytes."""

    def empty(self, like: Array, shape: Sequence[int] | None) -> Array:
        """Return a dense array with the dtype and device of `like`, by default in its shape."""

    def copy(self, dense: Array) -> Array: ...

    def counts(self, values: list[int], like: object) -> Array:
        """Return an int32 array: on the device of `like` if that is a tensor, else on the host."""

    def store(self, array: Array, dense: Array) -> None:
        """Write a copy that `dense` made back into its array."""

    def result(self, array: Array, dense: Array) -> Array:
        """Convert a new dense array to the type of `array`, which the caller passed."""


# The key is the package of an array's class. A module is imported when its first array is seen.
_MODULES = {
    "numpy": "rondel._arrays.numpy_adapter",
    "cupy": "rondel._arrays.cupy_adapter",
    "torch": "rondel.torch._comm.tensors",
}
_VIEWS = "rondel._arrays.views"
_DLPACK_CUDA = 2, 13  # These are the device types of plain and of managed memory.


def adapter_of(array: Array) -> ArrayAdapter:
    if adapter := _adapter_of_class(array.__class__):
        return adapter
    on_gpu = array.__dlpack_device__()[0] in _DLPACK_CUDA
    if on_gpu and importlib.util.find_spec("cupy") is None:
        raise ValueError(
            f"Rondel reads a {type(array).__name__} on a GPU through CuPy. Install it with the "
            "extra cuda12 or cuda13."
        )
    return importlib.import_module(_MODULES["cupy" if on_gpu else "numpy"]).DLPACK


def as_foreign(array: Array, dense: Array) -> Array:
    """Return `dense` as an array of `array`'s library, if that has `from_dlpack`."""
    if hasattr(array, "__array_namespace__"):
        library = array.__array_namespace__()
    else:
        library = sys.modules.get(type(array).__module__.partition(".")[0])
    return library.from_dlpack(dense) if hasattr(library, "from_dlpack") else dense


@functools.lru_cache(64)
def _adapter_of_class(kind: type) -> ArrayAdapter | None:
    """Return `None` for a class that is known only to speak DLPack."""
    if kind.__module__ == _VIEWS:
        return importlib.import_module(_VIEWS).ADAPTER
    for base in kind.__mro__:
        if module := _MODULES.get(base.__module__.partition(".")[0]):
            return importlib.import_module(module).ADAPTER
    if hasattr(kind, "__dlpack__"):
        return None
    raise TypeError(
        f"expected an array, such as NumPy's or another with __dlpack__, but got {kind.__name__}. "
        "Wrap numbers and lists in numpy.asarray or torch.tensor; send other objects with "
        "broadcast_object."
    )


def refuse_overlap(shape: Sequence[int], strides: Sequence[int]) -> None:
    if 0 not in shape and any(n > 1 and not step for n, step in zip(shape, strides, strict=True)):
        raise ValueError(
            "cannot write in place into a broadcast or expanded view, whose elements share memory. "
            "Copy it first, or use the call without the final underscore."
        )
