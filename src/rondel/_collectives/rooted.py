"""The collectives that have a root and a result of another size: reduce, gather and scatter."""

from typing import Any

from rondel import _checks, _core
from rondel._arrays.adapter import Array, ArrayAdapter
from rondel._collectives import ops, specs
from rondel._collectives.outputs import Output
from rondel._core import Kind
from rondel._runtime.process_sets import ProcessSet, group_of, group_rank, ranks_of, to_group_rank


def reduce(
    adapter: ArrayAdapter,
    array: Array,
    root_rank: int,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    *,
    out: Array | None = None,
    wait: bool = True,
) -> Any:
    """The ranks other than the root get an array with no elements, and ignore `out`."""
    group, kind = group_of(process_set), Kind.REDUCE
    source = adapter.dense(array, writes=False)
    root = to_group_rank(process_set, root_rank, "root_rank")
    if op == specs.Adasum:
        raise ValueError("only allreduce takes op=Adasum")
    factors = _checks.factors(prescale, postscale)
    spec = specs.reduction(kind, adapter, source.dtype, op, *factors, root=root)
    is_root = root == group_rank(process_set)
    output = Output(adapter, array, source, *((source.shape, out) if is_root else ((0,), None)))

    def finish(_: _core.Handle) -> Array:
        return output.deliver()

    shape = source.shape
    return ops.start(
        group, kind, spec, name, shape, adapter, source, output.dense, finish, wait=wait
    )


def gather(
    adapter: ArrayAdapter,
    array: Array,
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
    *,
    out: Array | None = None,
    wait: bool = True,
    rows: list[int] | None = None,
    equal_rows: bool = False,
) -> Any:
    """The ranks other than the root get no rows, and ignore `out`. See `ops.allgather`."""
    source, ranks = adapter.dense(array, writes=False), len(ranks_of(process_set))
    root = to_group_rank(process_set, root_rank, "root_rank")
    spec = specs.movement(Kind.GATHER, adapter, source.dtype, root, equal_rows=equal_rows)
    is_root, (own, *row) = root == group_rank(process_set), tuple(source.shape) or (1,)
    guess, out = (own * ranks * is_root, *row), out if is_root else None
    shift = -root * source.nbytes if equal_rows else None
    output = Output(adapter, array, source, guess, out, any_rows=True, shift=shift)
    splits = [own * (rank == root) for rank in range(ranks)]
    return ops.move_rows(
        Kind.GATHER, spec, name, process_set, adapter, source, output, splits, rows, wait=wait
    )


def scatter(
    adapter: ArrayAdapter,
    array: Array,
    root_rank: int,
    splits: Any,
    name: str | None,
    process_set: ProcessSet,
    *,
    out: Array | None = None,
    wait: bool = True,
) -> Any:
    """On the ranks other than the root, `array` gives only the dtype and the shape of a row."""
    source, ranks = adapter.dense(array, writes=False), len(ranks_of(process_set))
    root = to_group_rank(process_set, root_rank, "root_rank")
    spec = specs.movement(Kind.SCATTER, adapter, source.dtype, root)
    if not source.shape:
        raise ValueError("scatter splits the first dimension, but a scalar has none")
    (length, *row), own = source.shape, group_rank(process_set)
    counts = [length // ranks + (rank < length % ranks) for rank in range(ranks)]
    if splits is not None and own == root:
        counts = ops.checked_splits(splits, length, ranks)
    output = Output(adapter, array, source, (counts[own], *row), out, any_rows=True, shift=None)
    sent = counts if own == root else [0] * ranks
    return ops.move_rows(
        Kind.SCATTER, spec, name, process_set, adapter, source, output, sent, None, wait=wait
    )
