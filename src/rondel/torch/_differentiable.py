"""The blocking collectives on tensors, with Horovod's signatures and gradients.

Each function defines `run`, which is the collective, and `gradient`, which is its adjoint. The
gradients call these same functions, so they can be differentiated again. The in-place and
asynchronous forms have no gradient, and are those of the package `rondel`, which take any array.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rondel._collectives import grouped, ops
from rondel._collectives.handles import synchronize
from rondel._collectives.specs import Average, Sum, op_of
from rondel._core import Kind
from rondel._interface import collectives
from rondel._runtime.process_sets import ProcessSet, global_process_set, group_rank, ranks_of
from rondel.torch import _internals
from rondel.torch._comm.async_alltoall import padded
from rondel.torch._comm.fast_path import shortcut
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._comm.wire import wire_dtype
from rondel.torch.compression import Compression, Compressor

allreduce_ = shortcut(Kind.ALLREDUCE, in_place=True)(collectives.allreduce_)
broadcast_ = shortcut(Kind.BROADCAST, in_place=True)(collectives.broadcast_)


@shortcut(Kind.ALLREDUCE)
def allreduce(
    tensor: Tensor,
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> Tensor:
    """Return the element-wise reduction of every rank's tensor: by default, the average.

    Every rank gets the same bits. The gradient is the same reduction of the incoming gradients.

    Args:
        average: This is Horovod's deprecated way to choose between `op=Average` and `op=Sum`.
        name: Calls with the same name are paired across ranks. Unnamed calls pair by their order.
        compression: The tensor travels in a smaller form, as with `Compression.fp16`.
        op: The reduction is `Average`, `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        prescale_factor: Each rank's values are multiplied by this factor before the reduction.
        postscale_factor: The result is multiplied by this factor.
        process_set: Only these ranks take part.
        algorithm: A name such as "ring" overrides the job's `RONDEL_ALGORITHM`.
    """
    op = op_of(average, op)
    pre, post = prescale_factor, postscale_factor

    def run(own: Tensor, name: str | None, wire: str) -> Tensor:
        return ops.allreduce(
            ADAPTER, own, name, op, pre, post, process_set, algorithm=algorithm, wire=wire
        )

    return _reduce(tensor, name, compression, run, None)


@shortcut(Kind.ALLGATHER)
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return all ranks' tensors joined along the first dimension, whose length may differ.

    The gradient is this rank's rows of the average of the incoming gradients.
    """
    rows: list[int] = []
    shape = getattr(tensor, "shape", ())

    def run(own: Tensor) -> Tensor:
        return ops.allgather(ADAPTER, own, name, process_set, rows=rows)

    def gradient(incoming: Tensor) -> Tensor:
        mean = allreduce(incoming, process_set=process_set)
        return mean.split(rows)[group_rank(process_set)].view(shape)

    return _apply(tensor, run, gradient)


@shortcut(Kind.BROADCAST)
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Return the tensor of `root_rank`, which is a rank of the job even in a process set.

    Every rank must pass the same shape and dtype. The gradient is the average of the incoming
    gradients on the root, and zero elsewhere.
    """

    def run(own: Tensor) -> Tensor:
        return ops.broadcast(ADAPTER, own, root_rank, name, process_set)

    def gradient(incoming: Tensor) -> Tensor:
        mean = allreduce(incoming, process_set=process_set)
        is_root = ranks_of(process_set)[group_rank(process_set)] == root_rank
        # Unlike new zeros, these stay in the graph, so that every rank can differentiate again.
        return mean if is_root else mean.masked_fill(mean.new_ones((), dtype=torch.bool), 0)

    return _apply(tensor, run, gradient)


@shortcut(Kind.REDUCESCATTER)
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Return this rank's rows of the sum or average of every rank's tensor.

    If the rows do not divide evenly, the first ranks get one more. The gradient is a scaled
    `allgather`, and the arguments are those of `allreduce`.
    """
    pre, post = prescale_factor, postscale_factor

    def run(own: Tensor, name: str | None, wire: str) -> Tensor:
        return ops.reducescatter(ADAPTER, own, name, op, pre, post, process_set, wire=wire)

    def gradient(incoming: Tensor) -> Tensor:
        return allgather(incoming * _scatter_factor(op, pre, post, process_set), None, process_set)

    return _reduce(tensor, name, compression, run, gradient)


@shortcut(Kind.ALLTOALL)
def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to each rank r, by default equally many, and return the rows that came.

    If `splits` is given, the result is a pair: the rows, and how many came from each rank. The
    gradient sends the rows back.
    """
    rows: list[int] = []
    shape: Sequence[int] = getattr(tensor, "shape", ())

    def run(own: Tensor) -> Tensor:
        return ops.alltoall(ADAPTER, own, splits, name, process_set, rows=rows)[0]

    def gradient(incoming: Tensor) -> Tensor:
        return padded(alltoall(incoming, rows, None, process_set)[0], shape[0])

    received = _apply(tensor, run, gradient)
    return received if splits is None else (received, ADAPTER.counts(rows, splits))


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Return the `allreduce` of each tensor. Tensors of one dtype travel as one operation."""
    op, pre, post = op_of(average, op), prescale_factor, postscale_factor

    def run(own: Sequence[Tensor], name: str | None, wire: str) -> tuple[Tensor, ...]:
        handle = grouped.start_allreduce(own, name, op, pre, post, process_set, wire=wire)
        return synchronize(handle)

    return _reduce_all(tensors, name, compression, run, None)


def grouped_allgather(
    tensors: Iterable[Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    """Return the `allgather` of each tensor."""
    tensors = grouped.listed(tensors)
    shapes = [getattr(tensor, "shape", ()) for tensor in tensors]
    rows: list[list[int]] = []

    def run(own: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return synchronize(grouped.start_allgather(own, name, process_set, rows=rows))

    def gradient(incoming: Sequence[Tensor]) -> list[Tensor]:
        means = grouped_allreduce(incoming, process_set=process_set)
        return [
            mean.split(counts)[group_rank(process_set)].view(shape)
            for mean, counts, shape in zip(means, rows, shapes, strict=True)
        ]

    return _apply_to_all(tensors, run, gradient)


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Return the `reducescatter` of each tensor."""
    pre, post = prescale_factor, postscale_factor

    def run(own: Sequence[Tensor], name: str | None, wire: str) -> tuple[Tensor, ...]:
        handle = grouped.start_reducescatter(own, name, op, pre, post, process_set, wire=wire)
        return synchronize(handle)

    def gradient(incoming: Sequence[Tensor]) -> tuple[Tensor, ...]:
        factor = _scatter_factor(op, pre, post, process_set)
        return grouped_allgather([part * factor for part in incoming], None, process_set)

    return _reduce_all(tensors, name, compression, run, gradient)


def _scatter_factor(op: int, prescale: float, postscale: float, process_set: ProcessSet) -> float:
    """Return the factor by which a reducescatter scales its gradient."""
    return prescale * postscale * (len(ranks_of(process_set)) if op == Sum else 1)


def _reduce(
    tensor: Tensor, name: str | None, compression: Any, run: Callable, gradient: Callable | None
) -> Tensor:
    """Run a reduction. Without a `gradient`, the reduction is its own adjoint.

    The core applies fp16 and bf16 itself, and other compressors run here.
    """
    if (wire := wire_dtype(compression)) is None:
        smaller, context = compression.compress(tensor)
        reduced = _reduce(smaller, name, Compression.none, run, gradient)
        return compression.decompress(reduced, context)
    if not getattr(tensor, "requires_grad", False):
        return run(tensor, name, wire)
    gradient = gradient or (lambda incoming: _reduce(incoming, None, compression, run, None))
    return _apply(tensor, lambda own: run(own, name, wire), gradient)


def _reduce_all(
    tensors: Iterable, name: str | None, compression: Any, run: Callable, gradient: Callable | None
) -> list[Tensor]:
    """Run a grouped reduction, as `_reduce` runs a single one."""
    tensors = grouped.listed(tensors)
    if (wire := wire_dtype(compression)) is None:
        pairs = list(map(compression.compress, tensors))
        reduced = _reduce_all([pair[0] for pair in pairs], name, Compression.none, run, gradient)
        return list(map(compression.decompress, reduced, [context for _, context in pairs]))
    gradient = gradient or (lambda incoming: _reduce_all(incoming, None, compression, run, None))
    return list(_apply_to_all(tensors, lambda own: run(own, name, wire), gradient))


def _apply(tensor: Tensor, run: Callable[[Tensor], Tensor], gradient: Callable) -> Tensor:
    if getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
        return _Collective.apply(lambda x: (run(x[0]),), lambda x: (gradient(x[0]),), tensor)[0]
    return run(tensor)


def _apply_to_all(tensors: Sequence[Tensor], run: Callable, gradient: Callable) -> tuple:
    for tensor in tensors:
        ADAPTER.check(tensor)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Collective.apply(run, gradient, *tensors)
    return run(tensors)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable, gradient: Callable, *tensors: Tensor) -> tuple:
        ctx.gradient = gradient
        return run(tensors)

    @staticmethod
    @_internals.not_traced
    def backward(ctx: Any, *incoming: Tensor) -> tuple:
        return None, None, *ctx.gradient(incoming)
