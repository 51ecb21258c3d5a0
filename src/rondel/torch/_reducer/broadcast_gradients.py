"""Gives every rank one rank's gradients."""

from collections.abc import Sequence

import numpy as np
import torch

from rondel import _collectives
from rondel._arrays import numpy_adapter
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet
from rondel.torch._comm import sparse
from rondel.torch._comm.broadcast import broadcast_tensors
from rondel.torch._reducer.allreduce import Slot

_NONE, _DENSE = -1, 0  # or else a gradient's count of sparse dimensions


def adopt(name: str, slots: Sequence[Slot], offers: bool, process_set: ProcessSet) -> None:
    """All take the gradients of the first rank that `offers` its own."""
    forms = [_form(slot.parameter.grad) for slot in slots]
    own = np.array([[offers, world.rank(), *forms]], np.int32)
    everyone = _collectives.allgather(
        numpy_adapter.ADAPTER, own, name=name, process_set=process_set, despite_join=True
    )
    _, source, *wanted = everyone[everyone[:, 0].argmax()].tolist()
    for slot, form, needed in zip(slots, forms, wanted, strict=True):
        if needed == _NONE:
            slot.parameter.grad = None
        elif form != needed == _DENSE:
            slot.parameter.grad = Slot(slot.name, slot.parameter).copy_of(None)
        elif form != needed:
            slot.parameter.grad = sparse.nothing_like(slot.parameter, slot.dtype, needed)
    named = [(slot.name, slot.parameter.grad) for slot in slots if slot.parameter.grad is not None]
    broadcast_tensors(name, named, source, process_set, despite_join=True)


def _form(gradient: torch.Tensor | None) -> int:
    return _NONE if gradient is None else gradient.sparse_dim()
