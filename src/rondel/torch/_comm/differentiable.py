"""The blocking collectives, with Horovod's gradients. Each backward pass is a collective too.

Each function defines `run`, which is the collective, and `gradient`, which is its adjoint. The
gradients call these same functions, so they can be differentiated again.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rondel._collectives import grouped, ops
from rondel._collectives.handles import synchronize
from rondel._collectives.specs import Average, Sum
from rondel._runtime.process_sets import ProcessSet, group_rank, ranks_of
from rondel.torch import _internals
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._comm.wire import wire_dtype as wire_dtype


@dataclass(slots=True)
class ReduceOptions:
    """The options of a reduction, which its gradient shares."""

    process_set: ProcessSet
    op: int = Average
    prescale: float = 1.0
    postscale: float = 1.0
    algorithm: str | None = None

    def scatter_factor(self) -> float:
        """Return the factor by which a reducescatter scales its gradient."""
        ranks = len(ranks_of(self.process_set)) if self.op == Sum else 1
        return self.prescale * self.postscale * ranks


class _Collective(torch.autograd.Function):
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
        return _Collective.apply(run, gradient, *tensors)
    return run(tensors)


def _apply(tensor: Tensor, run: Callable[[Tensor], Tensor], gradient: Callable) -> Tensor:
    if getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
        return _Collective.apply(lambda x: (run(x[0]),), lambda x: (gradient(x[0]),), tensor)[0]
    return run(tensor)


def compressed(
    reduce: Callable, compression: Any, tensor: Tensor, name: str | None, how: ReduceOptions
) -> Tensor:
    """Call `reduce`. The core applies fp16 and bf16 itself, and other compressors run here."""
    wire = wire_dtype(compression)
    if wire is not None:
        return reduce(tensor, name, how, wire)
    smaller, context = compression.compress(tensor)
    return compression.decompress(reduce(smaller, name, how), context)


def all_compressed(
    reduce: Callable, compression: Any, tensors: Iterable, name: str | None, how: ReduceOptions
) -> list[Tensor]:
    tensors, wire = grouped.listed(tensors), wire_dtype(compression)
    if wire is not None:
        return list(reduce(tensors, name, how, wire))
    pairs = list(map(compression.compress, tensors))
    results = reduce([smaller for smaller, _ in pairs], name, how)
    return list(map(compression.decompress, results, [context for _, context in pairs]))


def allreduce(tensor: Tensor, name: str | None, how: ReduceOptions, wire: str = "") -> Tensor:
    def run(own: Tensor) -> Tensor:
        return ops.allreduce(
            ADAPTER,
            own,
            name,
            how.op,
            how.prescale,
            how.postscale,
            how.process_set,
            algorithm=how.algorithm,
            wire=wire,
        )

    if not getattr(tensor, "requires_grad", False):
        return run(tensor)
    return _apply(tensor, run, lambda incoming: allreduce(incoming, None, how, wire))


def allgather(tensor: Tensor, name: str | None, process_set: ProcessSet) -> Tensor:
    rows: list[int] = []
    shape = getattr(tensor, "shape", ())

    def run(own: Tensor) -> Tensor:
        return ops.allgather(ADAPTER, own, name, process_set, rows=rows)

    def gradient(incoming: Tensor) -> Tensor:
        mean = allreduce(incoming, None, ReduceOptions(process_set))
        return mean.split(rows)[group_rank(process_set)].view(shape)

    return _apply(tensor, run, gradient)


def broadcast(tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet) -> Tensor:
    def run(own: Tensor) -> Tensor:
        return ops.broadcast(ADAPTER, own, root_rank, name, process_set)

    def gradient(incoming: Tensor) -> Tensor:
        mean = allreduce(incoming, None, ReduceOptions(process_set))
        is_root = ranks_of(process_set)[group_rank(process_set)] == root_rank
        # Unlike new zeros, these stay in the graph, so that every rank can differentiate again.
        return mean if is_root else mean.masked_fill(mean.new_ones((), dtype=torch.bool), 0)

    return _apply(tensor, run, gradient)


def reducescatter(tensor: Tensor, name: str | None, how: ReduceOptions, wire: str = "") -> Tensor:
    def run(own: Tensor) -> Tensor:
        return ops.reducescatter(
            ADAPTER, own, name, how.op, how.prescale, how.postscale, how.process_set, wire=wire
        )

    def gradient(incoming: Tensor) -> Tensor:
        return allgather(incoming * how.scatter_factor(), None, how.process_set)

    return _apply(tensor, run, gradient)


def alltoall(
    tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet
) -> tuple[Tensor, Tensor]:
    rows: list[int] = []
    shape: Sequence[int] = getattr(tensor, "shape", ())

    def run(own: Tensor) -> Tensor:
        return ops.alltoall(ADAPTER, own, splits, name, process_set, rows=rows)[0]

    def gradient(incoming: Tensor) -> Tensor:
        return padded(alltoall(incoming, rows, None, process_set)[0], shape[0])

    return _apply(tensor, run, gradient), ADAPTER.counts(rows, splits)


def padded(gradient: Tensor, rows: int) -> Tensor:
    """Append zeros for the rows that an alltoall's splits left unsent."""
    unsent = rows - len(gradient)
    zeros = gradient.new_zeros(unsent, *gradient.shape[1:])
    return torch.cat([gradient, zeros]) if unsent else gradient


def grouped_allreduce(
    tensors: Sequence[Tensor], name: str | None, how: ReduceOptions, wire: str = ""
) -> tuple[Tensor, ...]:
    run = _grouped_run(grouped.start_allreduce, name, how, wire)
    return _apply_to_all(tensors, run, lambda back: grouped_allreduce(back, None, how, wire))


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None, process_set: ProcessSet
) -> tuple[Tensor, ...]:
    tensors = grouped.listed(tensors)
    shapes = [getattr(tensor, "shape", ()) for tensor in tensors]
    rows: list[list[int]] = []

    def run(own: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return synchronize(grouped.start_allgather(own, name, process_set, rows=rows))

    def gradient(incoming: Sequence[Tensor]) -> list[Tensor]:
        means = grouped_allreduce(incoming, None, ReduceOptions(process_set))
        return [
            mean.split(counts)[group_rank(process_set)].view(shape)
            for mean, counts, shape in zip(means, rows, shapes, strict=True)
        ]

    return _apply_to_all(tensors, run, gradient)


def grouped_reducescatter(
    tensors: Sequence[Tensor], name: str | None, how: ReduceOptions, wire: str = ""
) -> tuple[Tensor, ...]:
    def gradient(incoming: Sequence[Tensor]) -> tuple[Tensor, ...]:
        factor = how.scatter_factor()
        return grouped_allgather([part * factor for part in incoming], None, how.process_set)

    run = _grouped_run(grouped.start_reducescatter, name, how, wire)
    return _apply_to_all(tensors, run, gradient)


def _grouped_run(start: Callable, name: str | None, how: ReduceOptions, wire: str) -> Callable:
    return lambda own: synchronize(
        start(own, name, how.op, how.prescale, how.postscale, how.process_set, wire=wire)
    )
