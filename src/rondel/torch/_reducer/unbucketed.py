"""Reduces, one by one, the gradients that are sparse or that came after their bucket had left."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from rondel._collectives.specs import Max
from rondel._runtime.process_sets import group_of
from rondel.torch._comm import sparse
from rondel.torch._reducer.bucket import Bucket, GradMeta
from rondel.torch._reducer.comm import BucketComm
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import Gradients

_NONE, _DENSE = 0, 255  # Any other form is the number of a gradient's sparse dimensions.
Reduced = tuple[Tensor, Tensor | None, bool]
"""A parameter, its reduced gradient, and whether that is sparse on every rank that has one."""


def reduce_unbucketed(
    config: Config, comm: BucketComm, metas: Sequence[GradMeta], gradients: Gradients, step: int
) -> list[Reduced]:
    """Return a result for each parameter that has such a gradient on some rank."""
    process_set, own_forms = config.process_set, np.array(list(map(_form, gradients)), np.uint8)
    forms = config.allreduce_(own_forms, f"late gradients of {config.title}", Max)

    def start(meta: GradMeta, own: Tensor | None, form: int) -> Callable[[], Tensor | None]:
        if form != _DENSE and not config.sparse_as_dense:
            own = sparse.nothing_like(meta.parameter, meta.dtype, form) if own is None else own
            name = f"{meta.name} of {config.title}"
            return sparse.sparse_allreduce_async(own, name, config.op, process_set)
        bucket = Bucket(config, None, [GradMeta(meta.name, meta.parameter)], [meta.signature])
        work = comm.work(group_of(process_set), bucket)
        work.start([None if own is None else own.to_dense()], step=step, header=0)

        def finish() -> Tensor | None:
            work.advance()
            work.wait()
            result = work.results()[0]
            return result if result is None or form == _DENSE else result.to_sparse(form)

        return finish

    started = [
        (meta.parameter, start(meta, own, form), form)
        for meta, own, form in zip(metas, gradients, forms.tolist(), strict=True)
        if form != _NONE
    ]
    return [(parameter, finish(), form != _DENSE) for parameter, finish, form in started]


def _form(gradient: Tensor | None) -> int:
    return _NONE if gradient is None else gradient.sparse_dim() if gradient.is_sparse else _DENSE
