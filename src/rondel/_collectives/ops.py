"""The collectives on one array. Horovod's many spellings are thin functions over these.

Each function makes the array dense, looks up the spec, allocates the output and starts the core's
operation. It then returns the result or, with `wait=False`, a handle for `synchronize`.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from rondel import _checks, _core
from rondel._arrays.adapter import Array, ArrayAdapter
from rondel._collectives import handles, specs
from rondel._collectives.outputs import Output
from rondel._core import Kind
from rondel._errors import RondelError
from rondel._runtime import compiled, world
from rondel._runtime.process_sets import (
    ProcessSet,
    global_process_set,
    group_of,
    group_rank,
    ranks_of,
    to_group_rank,
)

_ALLREDUCE = Kind.ALLREDUCE
_BARRIER = _core.CollectiveSpec(Kind.BARRIER)


def allreduce(
    adapter: ArrayAdapter,
    array: Array,
    name: str | None = None,
    op: int = specs.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
    in_place: bool = False,
    out: Array | None = None,
    wait: bool = True,
    wire: str = "",
) -> Any:
    """Reduce the array over the ranks. `wire` names a narrower float type for it to travel in."""
    group = group_of(process_set)
    source = adapter.dense(array, writes=in_place)
    if algorithm is None:
        algorithm = world.current().settings.algorithm
    if process_set is not global_process_set:
        refuse_adasum(op, process_set)
    prescale, postscale = _checks.factors(prescale, postscale)
    spec = specs.reduction(
        _ALLREDUCE, adapter, source.dtype, op, prescale, postscale, algorithm, wire
    )
    if (
        wait and name is None and source is array and out is None
    ):  # Microseconds count on this usual path.
        shape, address, stream = source.shape, adapter.address(source), adapter.stream(source)
        output = source if in_place else adapter.empty(source, None)
        target = address if in_place else adapter.address(output)
        group.start(spec, None, shape, address, target, (source, output), wait=True, stream=stream)
        return output
    return _same_shape(
        group, _ALLREDUCE, spec, name, adapter, array, source, out, in_place=in_place, wait=wait
    )


def broadcast(
    adapter: ArrayAdapter,
    array: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    in_place: bool = False,
    out: Array | None = None,
    wait: bool = True,
) -> Any:
    group, kind = group_of(process_set), Kind.BROADCAST
    source = adapter.dense(array, writes=in_place)
    root = to_group_rank(process_set, root_rank, "root_rank")
    spec = specs.movement(kind, adapter, source.dtype, root)
    return _same_shape(
        group, kind, spec, name, adapter, array, source, out, in_place=in_place, wait=wait
    )


def allgather(
    adapter: ArrayAdapter,
    array: Array,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
    wait: bool = True,
    rows: list[int] | None = None,
    despite_join: bool = False,
    claims: bool = True,
    equal_rows: bool = False,
) -> Any:
    """Join all ranks' rows. If `rows` is given, fill it with each rank's row count.

    With `despite_join`, a rank that has joined gives no rows, where the call would otherwise fail.
    With `claims=False` the name is not reserved, so several calls in flight may share it.
    With `equal_rows`, ranks that give different numbers of rows disagree.
    """
    ranks, kind = len(ranks_of(process_set)), Kind.ALLGATHER
    source = adapter.dense(array, writes=False)
    spec = specs.movement(
        kind, adapter, source.dtype, despite_join=despite_join, equal_rows=equal_rows
    )
    own, *row = tuple(source.shape) or (1,)
    # Only equal shares tell in advance where this rank's rows will lie.
    shift = -group_rank(process_set) * source.nbytes if equal_rows else None
    output = Output(adapter, array, source, (own * ranks, *row), out, any_rows=True, shift=shift)
    claimed = kind if claims else None
    return move_rows(
        claimed, spec, name, process_set, adapter, source, output, None, rows, wait=wait
    )


def alltoall(
    adapter: ArrayAdapter,
    array: Array,
    splits: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
    wait: bool = True,
    rows: list[int] | None = None,
) -> Any:
    """Exchange rows. The result is a pair: the rows, and how many came from each rank.

    If `rows` is given, fill it with those counts too.
    """
    ranks, kind = len(ranks_of(process_set)), Kind.ALLTOALL
    source = adapter.dense(array, writes=False)
    spec = specs.movement(kind, adapter, source.dtype)
    if not source.shape:
        raise ValueError("alltoall splits the first dimension, but a scalar has none")
    counts, rows = checked_splits(splits, source.shape[0], ranks), [] if rows is None else rows
    guess = sum(counts), *source.shape[1:]
    output = Output(adapter, array, source, guess, out, any_rows=True, shift=None)

    def with_counts(result: Array) -> tuple[Array, Array]:
        return result, adapter.counts(rows, splits)

    outcome = move_rows(
        kind, spec, name, process_set, adapter, source, output, counts, rows, wait=wait
    )
    if wait:
        return with_counts(outcome)
    handles.then(outcome, with_counts)
    return outcome


def checked_splits(splits: Any, rows: int, ranks: int) -> list[int]:
    listed = [] if splits is None else splits.tolist() if hasattr(splits, "tolist") else splits
    try:
        counts = list(map(operator.index, listed))
    except TypeError:
        raise ValueError(f"splits must be a list or tensor of integers, not {splits!r}") from None
    if not counts:
        if rows % ranks:
            raise ValueError(
                f"alltoall cannot split {rows} rows equally among {ranks} ranks: pass splits"
            )
        return [rows // ranks] * ranks
    if len(counts) != ranks:
        raise ValueError(f"splits has {len(counts)} entries, but must have {ranks}: one a rank")
    if min(counts) < 0 or sum(counts) > rows:
        raise ValueError(
            f"splits is {counts}, but must be 0 or more each, and at most the {rows} rows in all"
        )
    return counts


def move_rows(
    kind: Kind | None,
    spec: _core.CollectiveSpec,
    name: str | None,
    process_set: ProcessSet,
    adapter: ArrayAdapter,
    source: Array,
    output: Output,
    splits: list[int] | None,
    rows: list[int] | None,
    *,
    wait: bool,
) -> Any:
    """Start an operation whose result has as many rows as the other ranks decide."""
    group, ranks, target = group_of(process_set), ranks_of(process_set), output.dense
    length, *row = tuple(source.shape) or (1,)
    shape, room = (length if splits is None else sum(splits), *row), target.shape[0]

    def finish(operation: _core.Handle) -> Array:
        if rows is not None:
            rows[:] = operation.rows
        return output.deliver_rows(operation, ranks)

    return start(
        group, kind, spec, name, shape, adapter, source, target, finish, splits, room, wait=wait
    )


def reducescatter(
    adapter: ArrayAdapter,
    array: Array,
    name: str | None = None,
    op: int = specs.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
    wait: bool = True,
    wire: str = "",
) -> Any:
    group, kind = group_of(process_set), Kind.REDUCESCATTER
    source = adapter.dense(array, writes=False)
    spec = scatter_spec(adapter, source, op, prescale, postscale, wire)
    (length, *row), own = source.shape, group_rank(process_set)
    each, extra = divmod(length, len(ranks_of(process_set)))
    shift = (own * each + min(own, extra)) * source.nbytes // max(length, 1)
    output = Output(adapter, array, source, (each + (own < extra), *row), out, shift=shift)

    def finish(operation: _core.Handle) -> Array:
        return output.deliver()

    shape = source.shape
    return start(group, kind, spec, name, shape, adapter, source, output.dense, finish, wait=wait)


def scatter_spec(
    adapter: ArrayAdapter, source: Array, op: int, prescale: float, postscale: float, wire: str
) -> _core.CollectiveSpec:
    op = specs.op_of(None, op)
    if op == specs.Adasum:
        raise RondelError("reducescatter does not take Adasum, which only allreduce has")
    if not source.shape:
        raise ValueError("reducescatter splits the first dimension, but a scalar has none")
    kind, (prescale, postscale) = Kind.REDUCESCATTER, _checks.factors(prescale, postscale)
    return specs.reduction(kind, adapter, source.dtype, op, prescale, postscale, "auto", wire)


def start_averaging_with(
    adapter: ArrayAdapter, dense: Array, *, peer: int, name: str, predivide: float
) -> int:
    """Start averaging an array in place with one other rank, which needs no process set."""
    group, kind = world.current().groups.pair(peer), _ALLREDUCE
    spec = specs.reduction(
        kind, adapter, dense.dtype, specs.Average, 1 / predivide, predivide, "ring"
    )
    return _same_shape(
        group, kind, spec, name, adapter, dense, dense, None, in_place=True, wait=False
    )


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank has called `barrier`. Asynchronous calls need not have finished."""
    _meet(group_of(process_set), _BARRIER, None)


def join(process_set: ProcessSet) -> int:
    """Sit out the other ranks' allreduces until all have joined, and return the last."""
    group, gpu = group_of(process_set), world.current().gpu
    spec = _core.CollectiveSpec(Kind.JOIN, gives_zeros=world.follows_horovod())
    # The data that stands in for this rank's is made on Rondel's own stream, so any will do here.
    stream = None if gpu is None else gpu[1].stream(0, guards_memory=True)
    return ranks_of(process_set)[_meet(group, spec, stream).last_to_join]


def _meet(
    group: _core.Group, spec: _core.CollectiveSpec, stream: _core.Stream | None
) -> _core.Handle:
    compiled.finish()
    earlier = handles.claims(group)
    operation = group.start(spec, None, (0,), 0, 0, None, wait=True, stream=stream)
    for claim in earlier:
        handles.release(claim)
    if world.current().gpu is not None:  # As on the host, earlier results can now be read.
        handles.order_after_finished()
    return operation


def refuse_adasum(op: int, process_set: ProcessSet) -> None:
    if op == specs.Adasum and process_set.process_set_id != 0:
        raise NotImplementedError("Adasum runs among all ranks only, not in a process set")


def _same_shape(
    group: _core.Group,
    kind: Kind,
    spec: _core.CollectiveSpec,
    name: str | None,
    adapter: ArrayAdapter,
    array: Array,
    source: Array,
    out: Array | None,
    *,
    in_place: bool,
    wait: bool,
) -> Any:
    """Start an operation whose result has the shape of `source`, the dense form of `array`."""
    output = None if in_place else Output(adapter, array, source, source.shape, out)

    def finish(operation: _core.Handle) -> Array:
        if output is not None:
            return output.deliver()
        if source is not array:
            adapter.store(array, source)
        return array

    target = source if output is None else output.dense
    return start(group, kind, spec, name, source.shape, adapter, source, target, finish, wait=wait)


def start(
    group: _core.Group,
    kind: Kind | None,
    spec: _core.CollectiveSpec,
    name: str | None,
    shape: Sequence[int],
    adapter: ArrayAdapter,
    source: Array,
    output: Array,
    finish: handles.Finish,
    splits: list[int] | None = None,
    room: int | None = None,
    *,
    wait: bool,
) -> Any:
    """Start an operation. Unless `kind` is `None`, its name is reserved while it is in flight."""
    address, target = adapter.address(source), adapter.address(output)
    owners, stream = (source, output), adapter.stream(source)
    claim = None if name is None or kind is None else handles.claim(group, kind, name)
    try:
        operation = group.start(
            spec,
            name,
            shape,
            address,
            target,
            owners,
            wait=wait,
            stream=stream,
            splits=splits,
            room=room,
        )
    except BaseException:
        handles.release(claim)
        raise
    if not wait:
        current = None if stream is None else partial(adapter.stream, source, output, like=stream)
        return handles.register(operation, finish, claim, current)
    handles.release(claim)
    return finish(operation)
