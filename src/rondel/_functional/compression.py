"""Compression to 16 bits, and Horovod's classes with `compress` and `decompress`."""

from collections.abc import Callable, Sequence
from typing import Any

from rondel._arrays.adapter import Array
from rondel._collectives.wire import wire_dtype
from rondel._functional.framework import Framework


class Cast:
    """Floats travel as `wire`. The core casts them; the two methods are for Horovod's programs."""

    def __init__(self, framework: Framework, wire: str) -> None:
        self._framework, self.wire = framework, wire

    def compress(self, tensor: Array) -> tuple[Array, str | None]:
        dtype = self._framework.form(tensor).dtype
        if not self.wire or "float" not in dtype:
            return tensor, None
        return self._framework.cast(tensor, self.wire), dtype

    def decompress(self, tensor: Array, ctx: str | None) -> Array:
        return tensor if ctx is None else self._framework.cast(tensor, ctx)


class Compression:
    """How floats travel: as they are with `none`, as float16 with `fp16`, as bfloat16 with `bf16`.

    An object with Horovod's methods `compress` and `decompress` serves as a compression too.
    """

    def __init__(self, framework: Framework) -> None:
        self.none = Cast(framework, "")
        self.fp16 = Cast(framework, "float16")
        self.bf16 = Cast(framework, "bfloat16")


def wire_of(compression: Any) -> str | None:
    """Return the dtype that the core casts to, "" for no cast, or None for a program's class."""
    if compression is None:
        return ""
    return compression.wire if type(compression) is Cast else wire_dtype(compression)


def through(
    compression: Any, reduce: Callable[[Sequence[Array]], list[Array]], arrays: Sequence[Array]
) -> list[Array]:
    """Reduce the arrays between a program's own `compress` and `decompress`, if it has any."""
    if wire_of(compression) is not None:
        return reduce(arrays)
    smaller, contexts = zip(*map(compression.compress, arrays), strict=True)
    return list(map(compression.decompress, reduce(smaller), contexts))
