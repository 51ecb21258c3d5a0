"""Adds the cause and the remedy to errors in which torch only reports a symptom of sharding."""

from collections.abc import Sequence
from typing import Any

from rondel.torch._fsdp import scalars

_MIXED = "mixed torch.Tensor and DTensor"
_OUTSIDE = (
    "With shard=3, a weight is whole only while its unit is being called. If a module reads the "
    "weights of a block, or calls another of its methods, pass shard_units= without that block."
)
_FREED = "out of bounds for storage of size 0", "its data is not allocated yet"
_ESCAPED = (
    "With shard=3, a block's weights are gathered when the backward pass reaches its output. If a "
    "block computes a side loss, return that from forward(), or keep it in an attribute of the "
    "block, or pass shard_units= without that block."
)


def add_for_forward(error: BaseException) -> None:
    _add(error, [_MIXED], _OUTSIDE)


def add_for_backward(error: BaseException, losses: Sequence[Any]) -> None:
    if any(map(scalars.is_adopted, losses)):
        _add(error, [_MIXED], scalars.REMEDY)
    _add(error, _FREED, _ESCAPED)


def _add(error: BaseException, symptoms: Sequence[str], remedy: str) -> None:
    text = error.args[0] if type(error) is RuntimeError and error.args else None
    if isinstance(text, str) and remedy not in text and any(each in text for each in symptoms):
        error.args = (f"{text}\n{remedy}", *error.args[1:])
