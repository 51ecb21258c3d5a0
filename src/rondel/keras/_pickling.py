"""Keras pickles by saving, which leaves the attachment behind, so a pickle marks the optimizer.

Such a pickle sets the mark with Python's own functions, and so opens without Rondel.
"""

import operator
from collections.abc import Iterable
from typing import Any

from rondel._runtime import world
from rondel.keras import _internals

_MARK = "_rondel_was_distributed"


class _Result:
    """This object is unpickled as the result of a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple:
        return self._call


def marking(reduced: tuple, attribute: str | None = None) -> tuple:
    """Extend what `__reduce__` has returned, so that it marks the object or this attribute."""
    if len(reduced) > 2:  # The pickle holds the object's attributes, and Keras has not saved it.
        return reduced
    whole = _Result(reduced[0], *reduced[1])
    optimizer = _Result(getattr, whole, attribute) if attribute else whole
    return operator.getitem, ((whole, _Result(setattr, optimizer, _MARK, True)), 0)  # noqa: FBT003


def is_marked(optimizer: Any) -> bool:
    both = optimizer, _internals.innermost(optimizer)
    return any(_MARK in getattr(one, "__dict__", ()) for one in both)


def refuse_marked(plain_optimizers: Iterable[Any]) -> None:
    if any(map(is_marked, plain_optimizers)) and world.is_initialized() and world.size() > 1:
        raise ValueError(
            "the model's optimizer was distributed, but a pickle does not hold that, so each rank "
            "would train alone. Pass it to DistributedOptimizer again. To train alone on purpose, "
            "compile the model with a new optimizer."
        )
