"""The blocking collectives, with Horovod's gradients. Each backward pass is a collective too."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rondel import _collectives
from rondel._collectives import grouped
from rondel._collectives.handles import synchronize
from rondel._collectives.specs import Average, Sum
from rondel._runtime.process_sets import ProcessSet, group_rank, ranks_of
from rondel.torch import _internals
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch.compression import _wire_of


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, run: Callable, gradient: Callable) -> Tensor:
        ctx.gradient = gradient
        return run(tensor)

    @staticmethod
    @_internals.not_traced
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient(incoming), None, None


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable, gradient: Callable, *tensors: Tensor) -> tuple:
        ctx.gradient = gradient
        return run(tensors)

    @staticmethod
    @_internals.not_traced
    def backward(ctx: Any, *incoming: Tensor) -> tuple:
        return None, None, *ctx.gradient(incoming)


def _apply_to_all(tensors: Sequence[Tensor], run: Callable, gradient: Callable) -> tuple:
    for tensor in tensors:
        ADAPTER.check(tensor)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Grouped.apply(run, gradient, *tensors)
    return run(tensors)


def _apply(tensor: Tensor, run: Callable[[Tensor], Tensor], gradient: Callable) -> Tensor:
    if getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
        return _Collective.apply(tensor, run, gradient)
    return run(tensor)


def compressed(collective: Callable, compression: Any, tensor: Tensor, *options: Any) -> Tensor:
    wire = _wire_of(compression)
    if wire is not None:
        return collective(tensor, *options, wire)
    smaller, context = compression.compress(tensor)
    return compression.decompress(collective(smaller, *options, ""), context)


def all_compressed(
    collective: Callable, compression: Any, tensors: Iterable[Tensor], *options: Any
) -> list[Tensor]:
    tensors, wire = grouped.listed(tensors), _wire_of(compression)
    if wire is not None:
        return list(collective(tensors, *options, wire))
    pairs = list(map(compression.compress, tensors))
    results = collective([smaller for smaller, _ in pairs], *options, "")
    return list(map(compression.decompress, results, [context for _, context in pairs]))


def allreduce(
    tensor: Tensor,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    algorithm: str | None,
    wire: str,
) -> Tensor:
    options = op, prescale, postscale, process_set, algorithm
    if not getattr(tensor, "requires_grad", False):
        return _collectives.allreduce(ADAPTER, tensor, name, *options, False, True, wire)
    return _apply(
        tensor,
        lambda own: _collectives.allreduce(ADAPTER, own, name, *options, False, True, wire),
        lambda incoming: allreduce(incoming, None, *options, wire),
    )


def _average(tensor: Tensor, process_set: ProcessSet) -> Tensor:
    return allreduce(tensor, None, Average, 1.0, 1.0, process_set, None, "")


def allgather(tensor: Tensor, name: str | None, process_set: ProcessSet) -> Tensor:
    rows: list[int] = []
    shape = getattr(tensor, "shape", ())
    return _apply(
        tensor,
        lambda own: _collectives.allgather(ADAPTER, own, name, process_set, True, rows),
        lambda incoming: (
            _average(incoming, process_set).split(rows)[group_rank(process_set)].view(shape)
        ),
    )


def broadcast(tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet) -> Tensor:
    def gradient(incoming: Tensor) -> Tensor:
        mean = _average(incoming, process_set)
        is_root = ranks_of(process_set)[group_rank(process_set)] == root_rank
        # Unlike new zeros, these stay in the graph, so that every rank can differentiate again.
        return mean if is_root else mean.masked_fill(mean.new_ones((), dtype=torch.bool), 0)

    return _apply(
        tensor,
        lambda own: _collectives.broadcast(ADAPTER, own, root_rank, name, process_set, False, True),
        gradient,
    )


def reducescatter(
    tensor: Tensor,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    wire: str,
) -> Tensor:
    def gradient(incoming: Tensor) -> Tensor:
        factor = _scatter_factor(op, prescale, postscale, process_set)
        return allgather(incoming * factor, None, process_set)

    options = op, prescale, postscale, process_set
    return _apply(
        tensor,
        lambda own: _collectives.reducescatter(ADAPTER, own, name, *options, True, wire),
        gradient,
    )


def _scatter_factor(op: int, prescale: float, postscale: float, process_set: ProcessSet) -> float:
    return prescale * postscale * (len(ranks_of(process_set)) if op == Sum else 1)


def alltoall(
    tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet
) -> tuple[Tensor, Tensor]:
    rows: list[int] = []
    shape: Sequence[int] = getattr(tensor, "shape", ())

    def run(own: Tensor) -> Tensor:
        return _collectives.alltoall(ADAPTER, own, splits, name, process_set, True, rows)[0]

    def gradient(incoming: Tensor) -> Tensor:
        back = alltoall(incoming, rows, None, process_set)[0]
        unsent = shape[0] - len(back)
        return torch.cat([back, back.new_zeros(unsent, *shape[1:])]) if unsent else back

    return _apply(tensor, run, gradient), ADAPTER.counts(rows, splits)


def grouped_allreduce(
    tensors: Sequence[Tensor],
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    wire: str,
) -> tuple[Tensor, ...]:
    options = op, prescale, postscale, process_set
    return _apply_to_all(
        tensors,
        lambda own: synchronize(grouped.start_allreduce(own, name, *options, False, wire)),
        lambda incoming: grouped_allreduce(incoming, None, *options, wire),
    )


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None, process_set: ProcessSet
) -> tuple[Tensor, ...]:
    tensors = grouped.listed(tensors)
    shapes = [getattr(tensor, "shape", ()) for tensor in tensors]
    rows: list[list[int]] = []

    def gradient(incoming: Sequence[Tensor]) -> list[Tensor]:
        means = grouped_allreduce(incoming, None, Average, 1.0, 1.0, process_set, "")
        return [
            mean.split(counts)[group_rank(process_set)].view(shape)
            for mean, counts, shape in zip(means, rows, shapes, strict=True)
        ]

    return _apply_to_all(
        tensors,
        lambda own: synchronize(grouped.start_allgather(own, name, process_set, rows)),
        gradient,
    )


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    wire: str,
) -> tuple[Tensor, ...]:
    options = op, prescale, postscale, process_set

    def gradient(incoming: Sequence[Tensor]) -> tuple[Tensor, ...]:
        factor = _scatter_factor(*options)
        return grouped_allgather([part * factor for part in incoming], None, process_set)

    return _apply_to_all(
        tensors,
        lambda own: synchronize(grouped.start_reducescatter(own, name, *options, wire)),
        gradient,
    )
