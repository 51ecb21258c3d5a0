"""Makes scalars that come from shards, such as a norm or a penalty, act as plain ones.

The changes to torch apply only to DTensors on the meshes of models at stage 3.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from rondel.torch import _internals
from rondel.torch._comm import dtensors

REMEDY = (
    "With shard=3, what you compute from parameters or their gradients outside the model is a "
    "DTensor. Call its full_tensor() on every rank before it meets a plain tensor, as in "
    "loss += penalty.full_tensor()."
)
_meshes: weakref.WeakSet = weakref.WeakSet()


def adopt(parameters: Iterable[Any]) -> None:
    _install()
    _meshes.update({parameter.device_mesh for parameter in parameters})


def is_adopted(value: Any) -> bool:
    return dtensors.is_dtensor(value) and value.device_mesh in _meshes


@functools.cache
def _install() -> None:
    from torch.distributed.tensor import DTensor

    _internals.handle_dtensor_item(_item)
    _internals.check_failed_dtensor_writes(_refuse_write)
    for operator in ("add", "sub", "mul", "truediv"):
        for name in (f"__{operator}__", f"__r{operator}__"):
            setattr(DTensor, name, _joining(getattr(DTensor, name)))


def _item(tensor: Tensor) -> Any:
    """torch would give `parameter.grad.norm().item()` the norm of this rank's part."""
    return (dtensors.whole_of if is_adopted(tensor) else _internals.local_of)(tensor).item()


def _joining(plain: Callable) -> Callable:
    """torch would make `loss + penalty` a DTensor, whose gradient the model could not take."""

    @functools.wraps(plain)
    def operate(own: Any, other: Any) -> Any:
        is_plain = isinstance(other, Tensor) and not dtensors.is_dtensor(other)
        if is_plain and other.requires_grad and own.dim() == 0 and is_adopted(own):
            own = own.full_tensor()
        return plain(own, other)

    return operate


def _refuse_write(target: object, *sources: object) -> None:
    if not dtensors.is_dtensor(target) and any(map(is_adopted, sources)):
        raise RuntimeError(f"a DTensor cannot be written into a plain tensor. {REMEDY}") from None
