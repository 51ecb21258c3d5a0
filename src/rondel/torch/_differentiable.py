"""The blocking collectives on tensors, with Horovod's signatures and with derivatives.

Each function defines `run`, which is the collective, and its adjoint: see `_derivatives`. The
adjoints call these same functions, so they can be differentiated again.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rondel._collectives import adjoints, grouped, ops, outputs, rooted
from rondel._collectives.adjoints import fan_in, scatter_factor
from rondel._collectives.handles import synchronize
from rondel._collectives.specs import Average, Product, Sum, op_of
from rondel._collectives.wire import wire_dtype
from rondel._core import Kind
from rondel._runtime.process_sets import ProcessSet, global_process_set, group_rank, ranks_of
from rondel.torch import _derivatives
from rondel.torch._comm.async_alltoall import padded
from rondel.torch._comm.fast_path import shortcut
from rondel.torch._comm.sparse import sparse_allreduce_async
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._derivatives import Adjoint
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
    out: Tensor | None = None,
) -> Tensor:
    """Return the element-wise reduction of every rank's tensor: by default, the average.

    Every rank gets the same bits. A sparse COO tensor has only `Average` and `Sum`.

    Args:
        average: This is Horovod's deprecated way to choose between `op=Average` and `op=Sum`.
        name: Calls with the same name are paired across ranks. Unnamed calls pair by their order.
        compression: The tensor travels in a smaller form, as with `Compression.fp16`.
        op: The reduction is `Average`, `Sum`, `Min`, `Max`, `Product`, `Adasum`, or one of
            `BitwiseAnd`, `BitwiseOr` and `BitwiseXor`.
        prescale_factor: Each rank's values are multiplied by this factor before the reduction.
        postscale_factor: The result is multiplied by this factor.
        process_set: Only these ranks take part.
        algorithm: A name such as "ring" overrides the job's `RONDEL_ALGORITHM`.
        out: The result goes into this tensor, and has no derivative.
    """
    op = op_of(average, op)
    pre, post = prescale_factor, postscale_factor

    def run(own: Tensor, name: str | None, wire: str) -> Tensor:
        return ops.allreduce(
            ADAPTER,
            own,
            name,
            op,
            pre,
            post,
            process_set,
            algorithm=algorithm,
            wire=wire,
            out=_direct(out, compression),
        )

    _derivatives.refuse_out(out, [tensor])
    if getattr(tensor, "is_sparse", False):
        options = {"compression": compression is Compression.none, "out": out is None}
        return _sparse_allreduce(tensor, name, op, pre * post, process_set, options)
    if not _derivatives.needs_graph(tensor) and (wire := wire_dtype(compression)) is not None:
        return run(tensor, name, wire)
    adjoint = allreduce_adjoint(op, pre, post, process_set, compression, algorithm)
    keeps = not adjoints.is_linear(op)
    return _into(out, _reduce([tensor], name, compression, _on_each(run), adjoint, keeps=keeps)[0])


@shortcut(Kind.ALLGATHER)
def allgather(
    tensor: Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return all ranks' tensors joined along the first dimension, whose length may differ."""
    rows: list[int] = []

    def run(own: Tensor) -> Tensor:
        return ops.allgather(ADAPTER, own, name, process_set, out=out, rows=rows)

    _derivatives.refuse_out(out, [tensor])
    adjoint = allgather_adjoint([tensor], [rows], process_set)
    return _derivatives.apply(_on_each(run), adjoint, [tensor])[0]


@shortcut(Kind.BROADCAST)
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return the tensor of `root_rank`, which is a rank of the job even in a process set.

    Every rank must pass the same shape and dtype.
    """

    def run(own: Tensor) -> Tensor:
        return ops.broadcast(ADAPTER, own, root_rank, name, process_set, out=out)

    _derivatives.refuse_out(out, [tensor])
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
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return this rank's rows of the reduction of every rank's tensor.

    If the rows do not divide evenly, the first ranks get one more. The arguments are those of
    `allreduce`.
    """
    pre, post = prescale_factor, postscale_factor

    def run(own: Tensor, name: str | None, wire: str) -> Tensor:
        target = _direct(out, compression)
        return ops.reducescatter(
            ADAPTER, own, name, op, pre, post, process_set, out=target, wire=wire
        )

    _derivatives.refuse_out(out, [tensor])
    adjoint = reducescatter_adjoint(op, pre, post, process_set)
    keeps = not adjoints.is_linear(op)
    return _into(out, _reduce([tensor], name, compression, _on_each(run), adjoint, keeps=keeps)[0])


@shortcut(Kind.ALLTOALL)
def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Any:
    """Send `splits[r]` rows to each rank r, by default equally many, and return the rows that came.

    If `splits` is given, the result is a pair: the rows, and how many came from each rank.
    """
    rows: list[int] = []

    def run(own: Tensor) -> Tensor:
        return ops.alltoall(ADAPTER, own, splits, name, process_set, out=out, rows=rows)[0]

    _derivatives.refuse_out(out, [tensor])
    adjoint = alltoall_adjoint(tensor, [rows], process_set)
    (received,) = _derivatives.apply(_on_each(run), adjoint, [tensor])
    return received if splits is None else (received, ADAPTER.counts(rows, splits))


def reduce(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return the reduction of every rank's tensor on the root, and an empty tensor on the others.

    The arguments are those of `allreduce`. Only the root uses `out`.
    """
    pre, post = prescale_factor, postscale_factor

    def run(own: Tensor) -> Tensor:
        return rooted.reduce(ADAPTER, own, root_rank, name, op, pre, post, process_set, out=out)

    _derivatives.refuse_out(out, [tensor])
    adjoint = reduce_adjoint(tensor, root_rank, op, pre, post, process_set)
    keeps = not adjoints.is_linear(op)
    return _derivatives.apply(_on_each(run), adjoint, [tensor], keeps=keeps)[0]


def gather(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return all ranks' rows on the root, as `allgather` joins them, and no rows on the others.

    Only the root uses `out`.
    """
    rows: list[int] = []

    def run(own: Tensor) -> Tensor:
        return rooted.gather(ADAPTER, own, root_rank, name, process_set, out=out, rows=rows)

    _derivatives.refuse_out(out, [tensor])
    adjoint = gather_adjoint(tensor, root_rank, [rows], process_set)
    return _derivatives.apply(_on_each(run), adjoint, [tensor])[0]


def scatter(
    tensor: Tensor,
    root_rank: int,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return this rank's rows of the root's tensor.

    Rank r gets the root's `splits[r]` rows. By default the rows are divided as by `reducescatter`.
    The other ranks' tensors give only the dtype and the shape of a row, so they may have no rows.
    For a derivative, all of them must require a gradient.
    """

    def run(own: Tensor) -> Tensor:
        return rooted.scatter(ADAPTER, own, root_rank, splits, name, process_set, out=out)

    _derivatives.refuse_out(out, [tensor])
    adjoint = scatter_adjoint(tensor, root_rank, process_set)
    return _derivatives.apply(_on_each(run), adjoint, [tensor])[0]


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Iterable[Tensor] | None = None,
) -> list[Tensor]:
    """Return the `allreduce` of each tensor. Tensors of one dtype travel as one operation."""
    op, pre, post = op_of(average, op), prescale_factor, postscale_factor
    out = None if out is None else grouped.listed(out)

    def run(own: Sequence[Tensor], name: str | None, wire: str) -> tuple[Tensor, ...]:
        handle = grouped.start_allreduce(
            own, name, op, pre, post, process_set, out=_direct(out, compression), wire=wire
        )
        return synchronize(handle)

    adjoint = allreduce_adjoint(op, pre, post, process_set, compression)
    keeps = not adjoints.is_linear(op)
    return _reduce_group(tensors, name, compression, run, adjoint, out, keeps=keeps)


def grouped_allgather(
    tensors: Iterable[Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Iterable[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Return the `allgather` of each tensor."""
    tensors = grouped.listed(tensors)
    rows: list[list[int]] = []

    def run(own: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return synchronize(grouped.start_allgather(own, name, process_set, out=out, rows=rows))

    _derivatives.refuse_out(out, tensors)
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
    *,
    out: Iterable[Tensor] | None = None,
) -> list[Tensor]:
    """Return the `reducescatter` of each tensor."""
    pre, post = prescale_factor, postscale_factor
    out = None if out is None else grouped.listed(out)

    def run(own: Sequence[Tensor], name: str | None, wire: str) -> tuple[Tensor, ...]:
        handle = grouped.start_reducescatter(
            own, name, op, pre, post, process_set, out=_direct(out, compression), wire=wire
        )
        return synchronize(handle)

    adjoint = reducescatter_adjoint(op, pre, post, process_set)
    keeps = not adjoints.is_linear(op)
    return _reduce_group(tensors, name, compression, run, adjoint, out, keeps=keeps)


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

    def combine(tensors: Sequence[Tensor], op: int, pre: float) -> list[Tensor]:
        if len(tensors) > 1:
            return grouped_allreduce(tensors, None, None, travel, op, pre, post, process_set)
        return [
            allreduce(
                tensors[0], None, None, travel, op, pre, post, process_set, algorithm=algorithm
            )
        ]

    def adjoint(incoming: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        if adjoints.is_linear(op):
            return combine(incoming, op, pre)
        adjoints.refuse_adasum(op)
        slopes = [_slope(op, own * pre, process_set) * pre for own in inputs]
        return [a * b for a, b in zip(combine(incoming, Sum, 1.0), slopes, strict=True)]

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
    def adjoint(incoming: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        is_linear = adjoints.is_linear(op)
        factor = scatter_factor(op if is_linear else Sum, pre, post, process_set)
        wholes = grouped_allgather([part * factor for part in incoming], None, process_set)
        if is_linear:
            return list(wholes)
        return [
            a * _slope(op, own * pre, process_set) for a, own in zip(wholes, inputs, strict=True)
        ]

    return adjoint


def reduce_adjoint(
    tensor: Tensor, root_rank: int, op: int, pre: float, post: float, process_set: ProcessSet
) -> Adjoint:
    shape: Sequence[int] = getattr(tensor, "shape", ())

    def adjoint(incoming: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        # Unlike new zeros, the sum of nothing stays in the graph.
        own = incoming[0] if _is_root(root_rank, process_set) else incoming[0].sum().expand(shape)
        factor = pre * post / (len(ranks_of(process_set)) if op == Average else 1)
        spread = broadcast(own, root_rank, None, process_set) * factor
        return [spread * _slope(op, inputs[0] * pre, process_set) if inputs else spread]

    return adjoint


def gather_adjoint(
    tensor: Tensor, root_rank: int, rows: Sequence[list[int]], process_set: ProcessSet
) -> Adjoint:
    shape: Sequence[int] = getattr(tensor, "shape", ())

    def adjoint(incoming: Sequence[Tensor], _: object) -> list[Tensor]:
        return [scatter(incoming[0], root_rank, rows[0], None, process_set).view(shape)]

    return adjoint


def scatter_adjoint(tensor: Tensor, root_rank: int, process_set: ProcessSet) -> Adjoint:
    shape: Sequence[int] = getattr(tensor, "shape", ())

    def adjoint(incoming: Sequence[Tensor], _: object) -> list[Tensor]:
        return [padded(gather(incoming[0], root_rank, None, process_set), shape[0])]

    return adjoint


def alltoall_adjoint(tensor: Tensor, rows: Sequence[list[int]], process_set: ProcessSet) -> Adjoint:
    shape: Sequence[int] = getattr(tensor, "shape", ())

    def adjoint(incoming: Sequence[Tensor], _: object) -> list[Tensor]:
        return [padded(alltoall(incoming[0], rows[0], None, process_set)[0], shape[0])]

    return adjoint


def broadcast_adjoint(root_rank: int, process_set: ProcessSet) -> Adjoint:
    def adjoint(incoming: Sequence[Tensor], _: object) -> list[Tensor]:
        total = allreduce(incoming[0], op=fan_in(), process_set=process_set)
        is_root = _is_root(root_rank, process_set)
        # Unlike new zeros, these stay in the graph, so that every rank can differentiate again.
        return [total if is_root else total.masked_fill(total.new_ones((), dtype=torch.bool), 0)]

    return adjoint


def _is_root(root_rank: int, process_set: ProcessSet) -> bool:
    return ranks_of(process_set)[group_rank(process_set)] == root_rank


def _direct(out: Any, compression: Any) -> Any:
    """The core cannot write into `out` if a compressor has yet to decompress the result."""
    return None if out is None or wire_dtype(compression) is None else out


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None or out is result:
        return result
    outputs.checked(ADAPTER, result, result.shape, out, any_rows=False)
    ADAPTER.store(out, result)
    return out


def _sparse_allreduce(
    tensor: Tensor,
    name: str | None,
    op: int,
    factor: float,
    process_set: ProcessSet,
    is_default: dict[str, bool],
) -> Tensor:
    if given := [option for option in is_default if not is_default[option]]:
        raise ValueError(f"an allreduce of a sparse tensor takes no {given[0]}")

    def run(own: Tensor) -> Tensor:
        total = sparse_allreduce_async(own, name, op, process_set)()
        return total if factor == 1 else total * factor

    def adjoint(incoming: Sequence[Tensor], _: object) -> list[Tensor]:
        dense = incoming[0].to_dense()  # Some ranks' gradients may be sparse, and others' not.
        return [allreduce(dense, op=op, postscale_factor=factor, process_set=process_set)]

    return _derivatives.apply(_on_each(run), adjoint, [tensor])[0]


def _reduce_group(
    tensors: Iterable[Tensor],
    name: str | None,
    compression: Any,
    run: Callable,
    adjoint: Adjoint,
    out: list[Tensor] | None,
    *,
    keeps: bool,
) -> list[Tensor]:
    _derivatives.refuse_out(out, tensors := grouped.listed(tensors))
    results = _reduce(tensors, name, compression, run, adjoint, keeps=keeps)
    return results if out is None else [_into(*pair) for pair in zip(out, results, strict=True)]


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
