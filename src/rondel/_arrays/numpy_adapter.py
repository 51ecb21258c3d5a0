"""These adapters serve NumPy's arrays, and any array in host memory that speaks DLPack."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rondel import _core
from rondel._arrays.adapter import Array, as_foreign, refuse_overlap


class NumPy:
    address = staticmethod(_core.address_of)

    def dense(self, array: Array, *, writes: bool) -> np.ndarray:
        if type(array) is not np.ndarray:
            if hasattr(array, "mask"):
                raise TypeError("a masked array would lose its mask: pass array.filled(value)")
            if writes and isinstance(array, np.generic):
                raise ValueError("a NumPy scalar cannot be changed in place")
            array = np.asarray(array)
        flags = array.flags
        if writes:
            if not flags.c_contiguous:
                refuse_overlap(array.shape, array.strides)
            if not flags.writeable:
                raise ValueError(
                    "cannot write in place into a read-only array. Copy it first, or use the call "
                    "without the final underscore."
                )
        if flags.c_contiguous and flags.aligned and array.dtype.isnative:
            return array
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def stream(self, *dense: Array, like: _core.Stream | None = None) -> None:
        return None

    @staticmethod
    def element(dtype: Any) -> tuple[str, int]:
        if dtype.hasobject:
            raise ValueError(
                f"an array of dtype {dtype} holds pointers, which mean nothing to another rank. "
                "Use broadcast_object."
            )
        return str(dtype), dtype.itemsize

    def empty(self, like: np.ndarray, shape: Sequence[int] | None) -> np.ndarray:
        return np.empty(like.shape if shape is None else shape, like.dtype)

    def copy(self, dense: np.ndarray) -> np.ndarray:
        return dense.copy()

    @staticmethod
    def counts(values: list[int], like: object) -> np.ndarray:
        return np.array(values, np.int32)

    def store(self, array: Array, dense: np.ndarray) -> None:
        np.copyto(array, dense)

    def result(self, array: Array, dense: np.ndarray) -> Array:
        return dense


class DLPack(NumPy):
    result = staticmethod(as_foreign)

    def dense(self, array: Array, *, writes: bool) -> np.ndarray:
        try:
            view = np.from_dlpack(array)
        except (BufferError, RuntimeError) as error:
            raise ValueError(
                f"cannot read this {type(array).__name__} through DLPack: {error}. It must be on "
                "the CPU or a CUDA GPU, with a dtype that NumPy has."
            ) from error
        return super().dense(view, writes=writes)

    def store(self, array: Array, dense: np.ndarray) -> None:
        np.copyto(np.from_dlpack(array), dense)


ADAPTER = NumPy()
DLPACK = DLPack()
