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
from rondel._core import Kind
from rondel._errors import RondelError
from rondel._runtime import world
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
    if wait and name is None and source is array:  # Microseconds count on this usual path.
        shape, address, stream = source.shape, adapter.address(source), adapter.stream(source)
        output = source if in_place else adapter.empty(source, None)
        target = address if in_place else adapter.address(output)
        group.start(spec, None, shape, address, target, (source, output), wait=True, stream=stream)
        return output
    return _same_shape(
        group, _ALLREDUCE, spec, name, adapter, array, source, in_place=in_place, wait=wait
    )


def broadcast(
    adapter: ArrayAdapter,
    array: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    in_place: bool = False,
    wait: bool = True,
) -> Any:
    group, kind = group_of(process_set), Kind.BROADCAST
    source = adapter.dense(array, writes=in_place)
    root = to_group_rank(process_set, root_rank, "root_rank")
    spec = specs.movement(kind, adapter, source.dtype, root)
    return _same_shape(
        group, kind, spec, name, adapter, array, source, in_place=in_place, wait=wait
    )


def allgather(
    adapter: ArrayAdapter,
    array: Array,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    wait: bool = True,
    rows: list[int] | None = None,
    despite_join: bool = False,
    claims: bool = True,
) -> Any:
    """Join all ranks' rows. If `rows` is given, fill it with each rank's row count.

    With `despite_join`, a rank that has joined gives no rows, where the call would otherwise fail.
    With `claims=False` the name is not reserved, so several calls in flight may share it.
    """
    group = group_of(process_set)
    source = adapter.dense(array, writes=False)
    spec = specs.movement(Kind.ALLGATHER, adapter, source.dtype, despite_join=despite_join)
    own, *rest = shape = tuple(source.shape) or (1,)
    guess = adapter.empty(source, (own * len(ranks_of(process_set)), *rest))

    def finish(operation: _core.Handle) -> Array:
        return adapter.result(array, _received(operation, adapter, guess, rows))

    kind = Kind.ALLGATHER if claims else None
    return _start(group, kind, spec, name, shape, adapter, source, guess, finish, wait=wait)


def alltoall(
    adapter: ArrayAdapter,
    array: Array,
    splits: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    wait: bool = True,
    rows: list[int] | None = None,
) -> Any:
    """Exchange rows. The result is a pair: the rows, and how many came from each rank.

    If `rows` is given, fill it with those counts too.
    """
    group, kind = group_of(process_set), Kind.ALLTOALL
    source = adapter.dense(array, writes=False)
    spec = specs.movement(kind, adapter, source.dtype)
    if not source.shape:
        raise ValueError("alltoall splits the first dimension, but a scalar has none")
    counts = _checked_splits(splits, source.shape[0], len(ranks_of(process_set)))
    shape = sum(counts), *source.shape[1:]
    guess = adapter.empty(source, shape)

    def finish(operation: _core.Handle) -> tuple[Array, Array]:
        output = adapter.result(array, _received(operation, adapter, guess, rows))
        return output, adapter.counts(operation.rows, splits)

    return _start(group, kind, spec, name, shape, adapter, source, guess, finish, counts, wait=wait)


def _checked_splits(splits: Any, rows: int, ranks: int) -> list[int]:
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


def _received(
    operation: _core.Handle, adapter: ArrayAdapter, guess: Array, rows: list[int] | None
) -> Array:
    """Return the rows that came. They are in `guess`, unless its length was guessed wrong."""
    if rows is not None:
        rows[:] = operation.rows
    total = sum(operation.rows)
    if total == guess.shape[0]:
        return guess
    output = adapter.empty(guess, (total, *guess.shape[1:]))
    operation.copy_result(adapter.address(output))
    return output


def reducescatter(
    adapter: ArrayAdapter,
    array: Array,
    name: str | None = None,
    op: int = specs.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    wait: bool = True,
    wire: str = "",
) -> Any:
    group, kind = group_of(process_set), Kind.REDUCESCATTER
    source = adapter.dense(array, writes=False)
    spec = scatter_spec(adapter, source, op, prescale, postscale, wire)
    each, extra = divmod(source.shape[0], len(ranks_of(process_set)))
    output = adapter.empty(source, (each + (group_rank(process_set) < extra), *source.shape[1:]))

    def finish(operation: _core.Handle) -> Array:
        return adapter.result(array, output)

    return _start(group, kind, spec, name, source.shape, adapter, source, output, finish, wait=wait)


def scatter_spec(
    adapter: ArrayAdapter, source: Array, op: int, prescale: float, postscale: float, wire: str
) -> _core.CollectiveSpec:
    op = specs.op_of(None, op)
    if op in list(specs.ReduceOp) and op not in (specs.Average, specs.Sum):
        raise RondelError(f"reducescatter takes Sum or Average, not {specs.ReduceOp(op).name}")
    if not source.shape:
        raise ValueError("reducescatter splits the first dimension, but a scalar has none")
    kind, (prescale, postscale) = Kind.REDUCESCATTER, _checks.factors(prescale, postscale)
    return specs.reduction(kind, adapter, source.dtype, op, prescale, postscale, "auto", wire)


def transfer(
    adapter: ArrayAdapter,
    array: Array,
    peer: int,
    name: str | None,
    process_set: ProcessSet,
    *,
    sends: bool,
    wait: bool = True,
) -> Any:
    """Send the array to `peer`, or receive into it. Messages with one name keep their order."""
    argument = "dst" if sends else "src"
    peer, own = ranks_of(process_set)[to_group_rank(process_set, peer, argument)], world.rank()
    if peer == own:
        raise ValueError(f"{argument} is {peer}, which is this rank itself")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, not {name!r}")
    sender, receiver = (own, peer) if sends else (peer, own)
    source = adapter.dense(array, writes=not sends)
    spec = specs.movement(Kind.TRANSFER, adapter, source.dtype, int(sender > receiver))
    name = ("" if name is None else f'"{name}" ') + f"from rank {sender} to rank {receiver}"
    if process_set.process_set_id:
        name += f" in process set {process_set.process_set_id}"

    def finish(operation: _core.Handle) -> Array:
        if not sends and source is not array:
            adapter.store(array, source)
        return None if sends else array

    group = world.current().groups.pair(peer)
    return _start(group, None, spec, name, source.shape, adapter, source, source, finish, wait=wait)


def start_averaging_with(
    adapter: ArrayAdapter, dense: Array, *, peer: int, name: str, predivide: float
) -> int:
    """Start averaging an array in place with one other rank, which needs no process set."""
    group, kind = world.current().groups.pair(peer), _ALLREDUCE
    spec = specs.reduction(
        kind, adapter, dense.dtype, specs.Average, 1 / predivide, predivide, "ring"
    )
    return _same_shape(group, kind, spec, name, adapter, dense, dense, in_place=True, wait=False)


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
    *,
    in_place: bool,
    wait: bool,
) -> Any:
    """Start an operation whose result has the shape of `source`, the dense form of `array`."""
    output = source if in_place else adapter.empty(source, None)

    def finish(operation: _core.Handle) -> Array:
        if not in_place:
            return adapter.result(array, output)
        if source is not array:
            adapter.store(array, source)
        return array

    return _start(group, kind, spec, name, source.shape, adapter, source, output, finish, wait=wait)


def _start(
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
    *,
    wait: bool,
) -> Any:
    """Start an operation. Unless `kind` is `None`, its name is reserved while it is in flight."""
    address, target = adapter.address(source), adapter.address(output)
    owners, stream = (source, output), adapter.stream(source)
    claim = None if name is None or kind is None else handles.claim(group, kind, name)
    try:
        operation = group.start(
            spec, name, shape, address, target, owners, wait=wait, stream=stream, splits=splits
        )
    except BaseException:
        handles.release(claim)
        raise
    if not wait:
        current = None if stream is None else partial(adapter.stream, source, output, like=stream)
        return handles.register(operation, finish, claim, current)
    handles.release(claim)
    return finish(operation)
