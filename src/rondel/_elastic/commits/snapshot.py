"""A copy of a value that nothing can change: a pickle, and its large arrays beside it as bytes."""

import io
import pickle
import pkgutil
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np

from rondel import _core

Blob = np.ndarray
"""Of bytes, in one dimension."""
Allocate = Callable[[int, Callable[[int], Blob]], Blob]
"""Gives a blob of so many bytes: one that is no longer needed, or else the function's."""

_HUGE_BYTES = 4 << 20


class Codec(Protocol):
    """Moves one library's arrays to blobs and back."""

    def freeze(self, value: Any, allocate: Allocate) -> tuple | None:
        """Fills one blob and describes it, unless the value is for pickle to deal with."""

    def thaw(self, description: tuple, blob: Blob, in_place: bool) -> Any: ...


class _Arrays:
    def freeze(self, value: Any, allocate: Allocate) -> tuple | None:
        if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
            return None
        np.copyto(allocate(value.nbytes, new_blob).view(value.dtype).reshape(value.shape), value)
        return value.dtype.str, value.shape

    def thaw(self, description: tuple, blob: Blob, in_place: bool) -> Any:
        dtype, shape = description
        return (blob if in_place else blob.copy()).view(dtype).reshape(shape)


CODECS: dict[str, Codec] = {"numpy": _Arrays()}
"""By the name that stored commits use."""
_PLAIN = {int, float, str, bool, bytes, tuple, list, dict, type(None)}


def new_blob(size: int) -> Blob:
    blob = np.empty(size, np.uint8)
    if size >= _HUGE_BYTES:
        _core.prefer_huge_pages(blob.ctypes.data, size)
    return blob


class Frozen(NamedTuple):
    text: bytes
    blobs: Sequence[Blob]

    def thaw(self, in_place: bool = False) -> Any:
        """With `in_place`, arrays stay on the CPU and in the blobs, and must only be read."""
        made: dict[int, Any] = {}

        class Unpickler(pickle.Unpickler):
            def persistent_load(_, reference: Any) -> Any:
                codec, index, description = reference
                if codec not in CODECS:
                    raise pickle.UnpicklingError(f"it holds {codec} data: import rondel.{codec}")
                if index not in made:
                    made[index] = CODECS[codec].thaw(description, self.blobs[index], in_place)
                return made[index]

        return Unpickler(io.BytesIO(self.text)).load()


def freeze(value: Any, spare: Frozen | None = None) -> Frozen:
    """It takes over the memory of `spare`, which is faster to fill than new memory."""
    blobs: list[Blob] = []
    old = spare.blobs if spare else ()
    seen: dict[int, tuple[Any, tuple]] = {}

    def allocate(size: int, new: Callable[[int], Blob]) -> Blob:
        fits = len(blobs) < len(old) and len(old[len(blobs)]) == size
        blobs.append(old[len(blobs)] if fits else new(size))
        return blobs[-1]

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> tuple | None:
            if type(obj) in _PLAIN:
                return None
            if id(obj) in seen:
                return seen[id(obj)][1]
            for name, codec in CODECS.items():
                if (description := codec.freeze(obj, allocate)) is not None:
                    seen[id(obj)] = obj, (name, len(blobs) - 1, description)
                    return seen[id(obj)][1]
            return None

        def reducer_override(self, obj: Any) -> Any:
            # cloudpickle would copy the script's own classes, and the copies would not be them.
            return NotImplemented if _has_a_name(obj) else super().reducer_override(obj)

    Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return Frozen(file.getvalue(), blobs)


def _has_a_name(obj: Any) -> bool:
    if not isinstance(obj, type | FunctionType) or obj.__module__ != "__main__":
        return False
    try:
        return pkgutil.resolve_name(f"__main__:{obj.__qualname__}") is obj
    except (AttributeError, ValueError):
        return False
