"""A snapshot is a copy of a value that later training cannot change.

A snapshot is a pickle with its arrays kept beside it as raw bytes. Those bytes go to a file or to
another host with no further copy, and the next snapshot can reuse their memory.
"""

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
"""A blob is a one-dimensional array of bytes."""
Allocate = Callable[[int, Callable[[int], Blob]], Blob]
"""An `Allocate` returns a spare blob of the given size, or else calls the given allocator."""

_HUGE_BYTES = 4 << 20


class ArraySerializer(Protocol):
    """A serializer copies one framework's arrays into blobs and back."""

    def dump(self, value: Any, allocate: Allocate) -> tuple | None:
        """Copy `value` into one blob and describe it, or return None to leave it to pickle."""

    def load(self, description: tuple, blob: Blob, *, in_place: bool) -> Any: ...


class _NumpySerializer:
    def dump(self, value: Any, allocate: Allocate) -> tuple | None:
        if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
            return None
        np.copyto(allocate(value.nbytes, new_blob).view(value.dtype).reshape(value.shape), value)
        return value.dtype.str, value.shape

    def load(self, description: tuple, blob: Blob, *, in_place: bool) -> Any:
        dtype, shape = description
        return (blob if in_place else blob.copy()).view(dtype).reshape(shape)


SERIALIZERS: dict[str, ArraySerializer] = {"numpy": _NumpySerializer()}
"""The keys are the names that stored commits use for the serializers."""
_PLAIN = {int, float, str, bool, bytes, tuple, list, dict, type(None)}


def new_blob(size: int) -> Blob:
    blob = np.empty(size, np.uint8)
    if size >= _HUGE_BYTES:
        _core.prefer_huge_pages(blob.ctypes.data, size)
    return blob


class Snapshot(NamedTuple):
    pickled: bytes
    blobs: Sequence[Blob]

    @classmethod
    def of(cls, value: Any, spare: "Snapshot | None" = None) -> "Snapshot":
        """Copy `value`. The memory of `spare` is overwritten, which is faster than new memory."""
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
                for name, serializer in SERIALIZERS.items():
                    if (description := serializer.dump(obj, allocate)) is not None:
                        seen[id(obj)] = obj, (name, len(blobs) - 1, description)
                        return seen[id(obj)][1]
                return None

            def reducer_override(self, obj: Any) -> Any:
                # cloudpickle would copy the script's own classes, and `isinstance` would then fail.
                return NotImplemented if _is_named_in_main(obj) else super().reducer_override(obj)

        Pickler(file := io.BytesIO(), protocol=5).dump(value)
        return cls(file.getvalue(), blobs)

    def load(self, *, in_place: bool = False) -> Any:
        """Rebuild the value. With `in_place`, its arrays are views of the blobs: only read them."""
        made: dict[int, Any] = {}

        class Unpickler(pickle.Unpickler):
            def persistent_load(_, reference: Any) -> Any:
                name, index, description = reference
                if name not in SERIALIZERS:
                    raise pickle.UnpicklingError(f"it holds {name} data: import rondel.{name}")
                if index not in made:
                    blob = self.blobs[index]
                    made[index] = SERIALIZERS[name].load(description, blob, in_place=in_place)
                return made[index]

        return Unpickler(io.BytesIO(self.pickled)).load()


def _is_named_in_main(obj: Any) -> bool:
    if not isinstance(obj, type | FunctionType) or obj.__module__ != "__main__":
        return False
    try:
        return pkgutil.resolve_name(f"__main__:{obj.__qualname__}") is obj
    except (AttributeError, ValueError):
        return False
