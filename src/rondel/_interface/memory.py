"""`empty` makes arrays that the ranks of a host can read and write where they lie."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rondel._collectives.objects import allgather_object
from rondel._runtime import world


def empty(shape: int | Sequence[int], dtype: Any = np.float64) -> np.ndarray:
    """Return an array in memory that the host's other ranks have mapped. Every rank calls this.

    Collectives on the array, or on a dense view of it, make no copy within the host. It has no
    values yet, and the ranks' shapes may differ. A forked child shares it with its parent.
    """
    kind, lengths = np.dtype(dtype), checked_shape(shape)
    if kind.hasobject:
        raise ValueError(f"an array of dtype {kind} holds pointers, which ranks cannot share")
    memory = shared_bytes(math.prod(lengths) * kind.itemsize)
    return np.empty(lengths, kind) if memory is None else np.ndarray(lengths, kind, memory)


def checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be an integer or several, not {shape!r}") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape is {lengths}, but no length may be negative")
    return lengths


def shared_bytes(count: int) -> np.ndarray | None:
    """Return None if the count is 0, or if this rank shares memory with no other."""
    groups = world.current().groups
    return groups.open_window(allgather_object(count, "empty()"), allgather_object)
