"""A spec holds a call's checked options for the core. One is made for each combination."""

import enum
import functools
import math
import warnings
from collections.abc import Hashable
from typing import Any

from rondel import _checks, _core
from rondel._arrays.adapter import ArrayAdapter


class ReduceOp(enum.IntEnum):
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5
    BitwiseAnd = 6
    BitwiseOr = 7
    BitwiseXor = 8

    __module__ = "rondel"

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.name  # A pickle then holds the public name, such as `rondel.Sum`.


Average, Sum, Adasum = ReduceOp.Average, ReduceOp.Sum, ReduceOp.Adasum
Min, Max, Product = ReduceOp.Min, ReduceOp.Max, ReduceOp.Product
BitwiseAnd, BitwiseOr, BitwiseXor = ReduceOp.BitwiseAnd, ReduceOp.BitwiseOr, ReduceOp.BitwiseXor


def op_of(average: object, op: int | None) -> int:
    """Return the reduction that Horovod's arguments `average` and `op` ask for."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("pass either op or average, not both: op supersedes average")
    warnings.warn("average is deprecated: pass op=Average or op=Sum", DeprecationWarning, 3)
    return Average if _checks.flag("average", average) else Sum


# The cache is bounded, since a program may pass a new factor at every step. The factors must be
# floats: a tensor would be looked up by its identity, whatever it holds by now.
@functools.lru_cache(1024, typed=True)
def reduction(
    kind: _core.Kind,
    adapter: ArrayAdapter,
    dtype: Hashable,
    op: int,
    prescale: float = 1.0,
    postscale: float = 1.0,
    algorithm: str = "auto",
    wire: str = "",
    *,
    root: int = 0,
) -> _core.CollectiveSpec:
    if not _checks.is_whole(op) or op not in list(ReduceOp):
        raise ValueError(f"op is {op!r}, but must be one of: {', '.join(ReduceOp.__members__)}")
    if not (math.isfinite(prescale) and math.isfinite(postscale)):
        raise ValueError(f"scale factors must be finite, but are {prescale} and {postscale}")
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name such as 'ring', not {algorithm!r}")
    name, item_bytes = adapter.element(dtype)
    return _core.CollectiveSpec(
        kind,
        name,
        item_bytes,
        int(op),
        prescale,
        postscale,
        algorithm.strip().lower(),
        wire,
        root=root,
    )


@functools.lru_cache(1024)
def movement(
    kind: _core.Kind,
    adapter: ArrayAdapter,
    dtype: Hashable,
    root: int = 0,
    *,
    despite_join: bool = False,
    equal_rows: bool = False,
) -> _core.CollectiveSpec:
    """Return the spec of a call that only moves its data. `root` is a group rank."""
    return _core.CollectiveSpec(
        kind, *adapter.element(dtype), root=root, despite_join=despite_join, equal_rows=equal_rows
    )
