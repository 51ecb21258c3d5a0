"""Reduces the gradients that are not in their buckets, each on its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rondel import _collectives
from rondel._arrays import numpy_adapter
from rondel._collectives import specs
from rondel._runtime.process_sets import ProcessSet, group_of
from rondel.torch._comm import sparse
from rondel.torch._reducer.allreduce import Bucket, Reduction, Slot
from rondel.torch.compression._comm import take_off

_DENSE = 255  # in place of a gradient's count of sparse dimensions


class Late(NamedTuple):
    slot: Slot
    gradient: Tensor | None
    is_sparse: bool
    """On every rank that has one."""


def reduce_late(
    process_set: ProcessSet,
    title: str,
    slots: Sequence[Slot],
    gradients: Sequence[Tensor | None],
    reduction: Reduction,
    step: int,
) -> list[Late]:
    """One result for each slot that has a gradient on some rank."""
    name, group = f"late gradients of {title}", group_of(process_set)
    forms = np.array(list(map(_form, gradients)), np.uint8)
    _collectives.allreduce(
        numpy_adapter.ADAPTER,
        forms,
        name=name,
        op=specs.Max,
        process_set=process_set,
        algorithm="auto",
        in_place=True,
    )

    def start(slot: Slot, own: Tensor | None, form: int) -> Callable[[], Tensor | None]:
        if form != _DENSE and not reduction.sparse_as_dense:
            own = sparse.nothing_like(slot.parameter, slot.dtype, form) if own is None else own
            return sparse.start_allreduce(own, f"{slot.name} of {title}", reduction.op, process_set)
        bucket = Bucket(name, [Slot(slot.name, slot.parameter)], reduction, [slot.entry])
        flight = take_off(group, bucket, [None if own is None else own.to_dense()], step, 0)

        def land() -> Tensor | None:
            flight.go_on()
            flight.wait()
            result = flight.results()[0]
            return result if result is None or form == _DENSE else result.to_sparse(form)

        return land

    started = [
        (slot, start(slot, own, form), form)
        for slot, own, form in zip(slots, gradients, forms.tolist(), strict=True)
        if form
    ]
    return [Late(slot, land(), form != _DENSE) for slot, land, form in started]


def _form(gradient: Tensor | None) -> int:
    return 0 if gradient is None else gradient.sparse_dim() if gradient.is_sparse else _DENSE
