"""Gives every rank the gradients of one rank, whether they are dense, sparse or None."""

from collections.abc import Sequence

import numpy as np

from rondel import _collectives
from rondel._arrays.numpy_adapter import ADAPTER
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet
from rondel.torch._comm import sparse
from rondel.torch._comm.broadcast import broadcast_tensors
from rondel.torch._reducer.bucket import GradMeta

_NONE, _DENSE = -1, 0  # Any other form is the number of a gradient's sparse dimensions.


def broadcast_gradients(
    name: str, metas: Sequence[GradMeta], process_set: ProcessSet, *, is_source: bool
) -> None:
    """Overwrite the gradients with those of the lowest rank that passes `is_source=True`."""
    gradients = (meta.parameter.grad for meta in metas)
    forms = [_NONE if gradient is None else gradient.sparse_dim() for gradient in gradients]
    own = np.array([[is_source, world.rank(), *forms]], np.int32)
    rows = _collectives.allgather(
        ADAPTER, own, name=name, process_set=process_set, despite_join=True
    )
    _, source, *source_forms = rows[rows[:, 0].argmax()].tolist()
    for meta, form, needed in zip(metas, forms, source_forms, strict=True):
        if needed == _NONE:
            meta.parameter.grad = None
        elif form != needed == _DENSE:
            meta.parameter.grad = GradMeta(meta.name, meta.parameter).copy(None)
        elif form != needed:
            meta.parameter.grad = sparse.nothing_like(meta.parameter, meta.dtype, needed)
    named = [(meta.name, meta.parameter.grad) for meta in metas if meta.parameter.grad is not None]
    broadcast_tensors(name, named, source, process_set, despite_join=True)
