"""The blocking collectives on tensors, with Horovod's signatures and with derivatives.

Each function defines `run`, which is the collective, and its adjoint: see `_derivatives`. The
adjoints call these same functions, so they can be differentiated again.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rondel._collectives import grouped, ops
from rondel._collectives.handles import synchronize
from rondel._collectives.specs import Average, Product, Sum, op_of
from rondel._core import Kind
from rondel._runtime.process_sets import ProcessSet, global_process_set, group_rank, ranks_of
from rondel.torch import _derivatives
from rondel.torch._comm.async_alltoall import padded
from rondel.torch._comm.fast_path import shortcut
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._comm.wire import wire_dtype
from rondel.torch._derivatives import Adjoint, fan_in, scatter_factor
from rondel.torch.compression import Compression, Compressor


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

    Every rank gets the same bits.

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

    if not _derivatives.needs_graph(tensor) and (wire := wire_dtype(compression)) is not None:
        return run(tensor, name, wire)
    adjoint = allreduce_adjoint(op, pre, post, process_set, compression, algorithm)
    keeps = not _derivatives.is_linear(op)
    return _reduce([tensor], name, compression, _on_each(run), adjoint, keeps=keeps)[0]


@shortcut(Kind.ALLGATHER)
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return all ranks' tensors joined along the first dimension, whose length may differ."""
    rows: list[int] = []

    def run(own: Tensor) -> Tensor:
        return ops.allgather(ADAPTER, own, name, process_set, rows=rows)

    adjoint = allgather_adjoint([tensor], [rows], process_set)
    return _derivatives.apply(_on_each(run), adjoint, [tensor])[0]


@shortcut(Kind.BROADCAST)
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Return the tensor of `root_rank`, which is a rank of the job even in a process set.

    Every rank must pass the same shape and dtype.
    """

    def run(own: Tensor) -> Tensor:
        return ops.broadcast(ADAPTER, own, root_rank, name, process_set)

    return _derivatives.apply(_on_each(run), broadcast_adjoint(root_rank, process_set), [tensor])[0]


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

    If the rows do not divide evenly, the first ranks get one more. The arguments are those of
    `allreduce`.
    """
    pre, post = prescale_factor, postscale_factor

    def run(own: Tensor, name: str | None, wire: str) -> Tensor:
        return ops.reducescatter(ADAPTER, own, name, op, pre, post, process_set, wire=wire)

    adjoint = reducescatter_adjoint(op, pre, post, process_set)
    return _reduce([tensor], name, compression, _on_each(run), adjoint)[0]


@shortcut(Kind.ALLTOALL)
def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to each rank r, by default equally many, and return the rows that came.

    If `splits` is given, the result is a pair: the rows, and how many came from each rank.
    """
    rows: list[int] = []

    def run(own: Tensor) -> Tensor:
        return ops.alltoall(ADAPTER, own, splits, name, process_set, rows=rows)[0]

    adjoint = alltoall_adjoint(tensor, [rows], process_set)
    (received,) = _derivatives.apply(_on_each(run), adjoint, [tensor])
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

    adjoint = allreduce_adjoint(op, pre, post, process_set, compression)
    keeps = not _derivatives.is_linear(op)
    return _reduce(grouped.listed(tensors), name, compression, run, adjoint, keeps=keeps)


def grouped_allgather(
    tensors: Iterable[Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    """Return the `allgather` of each tensor."""
    tensors = grouped.listed(tensors)
    rows: list[list[int]] = []

    def run(own: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return synchronize(grouped.start_allgather(own, name, process_set, rows=rows))

    adjoint = allgather_adjoint(tensors, rows, process_set)
    for tensor in tensors:
        ADAPTER.check(tensor)
    return _derivatives.apply(run, adjoint, tensors)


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

    adjoint = reducescatter_adjoint(op, pre, post, process_set)
    return _reduce(grouped.listed(tensors), name, compression, run, adjoint)


def allreduce_adjoint(
    op: int,
    pre: float,
    post: float,
    process_set: ProcessSet,
    compression: Any = Compression.none,
    algorithm: str | None = None,
) -> Adjoint:
    """Return the adjoint of an allreduce. That of a sum or an average is the same allreduce."""
    # A compressor that the core does not apply has nodes of its own in the graph.
    travel = Compression.none if wire_dtype(compression) is None else compression

    def reduce(tensors: Sequence[Tensor], op: int, pre: float) -> list[Tensor]:
        if len(tensors) > 1:
            return grouped_allreduce(tensors, None, None, travel, op, pre, post, process_set)
        return [
            allreduce(
                tensors[0], None, None, travel, op, pre, post, process_set, algorithm=algorithm
            )
        ]

    def adjoint(incoming: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        if _derivatives.is_linear(op):
            return reduce(incoming, op, pre)
        _derivatives.refuse_adasum(op)
        slopes = [_slope(op, own * pre, process_set) * pre for own in inputs]
        return [a * b for a, b in zip(reduce(incoming, Sum, 1.0), slopes, strict=True)]

    return adjoint


def _slope(op: int, own: Tensor, process_set: ProcessSet) -> Tensor:
    """Return the derivative of a product, a minimum or a maximum by this rank's values.

    Ranks that tie share the gradient, as they do in `torch.amax`.
    """
    if op == Product:
        everyone, place = allgather(own[None], None, process_set), group_rank(process_set)
        return torch.cat([everyone[:place], everyone[place + 1 :]]).prod(0)
    wins = (own == allreduce(own.detach(), op=op, process_set=process_set)).to(own.dtype)
    return wins / allreduce(wins, op=Sum, process_set=process_set)


def allgather_adjoint(
    tensors: Sequence[Tensor], rows: Sequence[list[int]], process_set: ProcessSet
) -> Adjoint:
    """`rows` will hold each tensor's counts of rows once the call is done."""
    shapes = [getattr(tensor, "shape", ()) for tensor in tensors]

    def adjoint(incoming: Sequence[Tensor], _: object) -> list[Tensor]:
        if len(incoming) == 1:
            totals = [allreduce(incoming[0], op=fan_in(), process_set=process_set)]
        else:
            totals = grouped_allreduce(incoming, op=fan_in(), process_set=process_set)
        return [
            total.split(counts)[group_rank(process_set)].view(shape)
            for total, counts, shape in zip(totals, rows, shapes, strict=True)
        ]

    return adjoint


def reducescatter_adjoint(op: int, pre: float, post: float, process_set: ProcessSet) -> Adjoint:
    def adjoint(incoming: Sequence[Tensor], _: object) -> list[Tensor]:
        factor = scatter_factor(op, pre, post, process_set)
        return list(grouped_allgather([part * factor for part in incoming], None, process_set))

    return adjoint


def alltoall_adjoint(tensor: Tensor, rows: Sequence[list[int]], process_set: ProcessSet) -> Adjoint:
    shape: Sequence[int] = getattr(tensor, "shape", ())

    def adjoint(incoming: Sequence[Tensor], _: object) -> list[Tensor]:
        return [padded(alltoall(incoming[0], rows[0], None, process_set)[0], shape[0])]

    return adjoint


def broadcast_adjoint(root_rank: int, process_set: ProcessSet) -> Adjoint:
    def adjoint(incoming: Sequence[Tensor], _: object) -> list[Tensor]:
        total = allreduce(incoming[0], op=fan_in(), process_set=process_set)
        is_root = ranks_of(process_set)[group_rank(process_set)] == root_rank
        # Unlike new zeros, these stay in the graph, so that every rank can differentiate again.
        return [total if is_root else total.masked_fill(total.new_ones((), dtype=torch.bool), 0)]

    return adjoint


def _on_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    return lambda tensors, *options: [function(tensor, *options) for tensor in tensors]


def _reduce(
    tensors: Sequence[Tensor],
    name: str | None,
    compression: Any,
    run: Callable,
    adjoint: Adjoint,
    *,
    keeps: bool = False,
) -> list[Tensor]:
    """Run a reduction. The core applies fp16 and bf16 itself, and other compressors run here."""
    if (wire := wire_dtype(compression)) is None:
        pairs = list(map(compression.compress, tensors))
        smaller = [pair[0] for pair in pairs]
        reduced = _reduce(smaller, name, Compression.none, run, adjoint, keeps=keeps)
        return list(map(compression.decompress, reduced, [context for _, context in pairs]))
    for tensor in tensors:
        ADAPTER.check(tensor)
    return list(_derivatives.apply(lambda own: run(own, name, wire), adjoint, tensors, keeps=keeps))
