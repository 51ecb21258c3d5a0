"""Each collective once, for any array library. Horovod's many spellings are thin lines over these.

With `wait`, a function returns the result; without, a handle for `synchronize`.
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
_JOIN = _core.CollectiveSpec(Kind.JOIN)


def allreduce(
    library: ArrayAdapter,
    array: Array,
    name: str | None = None,
    op: int = specs.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
    algorithm: str | None = None,
    in_place: bool = False,
    wait: bool = True,
    wire: str = "",
) -> Any:
    group = group_of(process_set)
    source = library.dense(array, in_place)
    if algorithm is None:
        algorithm = world.current().settings.algorithm
    if process_set is not global_process_set:
        refuse_adasum(op, process_set)
    spec = specs.reduction(
        _ALLREDUCE,
        library,
        source.dtype,
        op,
        *_checks.factors(prescale, postscale),
        algorithm,
        wire,
    )
    if wait and name is None and source is array:  # where microseconds count
        shape, address, stream = source.shape, library.address(source), library.stream(source)
        if in_place:
            group.start(spec, None, shape, address, address, source, True, stream)
            return array
        output = library.empty(source, None)
        owners = source, output
        group.start(spec, None, shape, address, library.address(output), owners, True, stream)
        return output
    return _same_shape(group, _ALLREDUCE, spec, name, library, array, source, in_place, wait)


def broadcast(
    library: ArrayAdapter,
    array: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    in_place: bool = False,
    wait: bool = True,
) -> Any:
    group = group_of(process_set)
    source = library.dense(array, in_place)
    root = to_group_rank(process_set, root_rank, "root_rank")
    spec = specs.movement(Kind.BROADCAST, library, source.dtype, root)
    return _same_shape(group, Kind.BROADCAST, spec, name, library, array, source, in_place, wait)


def allgather(
    library: ArrayAdapter,
    array: Array,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    wait: bool = True,
    rows: list[int] | None = None,
    despite_join: bool = False,
    claims: bool = True,
) -> Any:
    """Fills `rows`, if given, with how many each rank gave. Only `claims` takes the name."""
    group = group_of(process_set)
    source = library.dense(array, False)
    spec = specs.movement(Kind.ALLGATHER, library, source.dtype, 0, despite_join)
    own, *rest = shape = tuple(source.shape) or (1,)
    guess = library.empty(source, (own * len(ranks_of(process_set)), *rest))

    def finish(operation: _core.Handle) -> Array:
        if rows is not None:
            rows[:] = operation.rows
        return library.result(array, _rows_that_came(operation, library, guess))

    kind = Kind.ALLGATHER if claims else None
    return _start(group, kind, spec, name, shape, library, source, guess, finish, wait)


def alltoall(
    library: ArrayAdapter,
    array: Array,
    splits: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    wait: bool = True,
    rows: list[int] | None = None,
) -> Any:
    """The result is a pair: the rows, and how many came from each rank, as in `rows` if given."""
    group = group_of(process_set)
    source = library.dense(array, False)
    kind = Kind.ALLTOALL
    spec = specs.movement(kind, library, source.dtype)
    if not source.shape:
        raise ValueError("alltoall splits the first dimension, but a scalar has none")
    counts = _checked_splits(splits, source.shape[0], len(ranks_of(process_set)))
    shape = sum(counts), *source.shape[1:]
    guess = library.empty(source, shape)

    def finish(operation: _core.Handle) -> tuple[Array, Array]:
        if rows is not None:
            rows[:] = operation.rows
        output = library.result(array, _rows_that_came(operation, library, guess))
        return output, library.counts(operation.rows, splits)

    return _start(group, kind, spec, name, shape, library, source, guess, finish, wait, counts)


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


def _rows_that_came(operation: _core.Handle, library: ArrayAdapter, guess: Array) -> Array:
    total = sum(operation.rows)
    if total == guess.shape[0]:
        return guess
    output = library.empty(guess, (total, *guess.shape[1:]))
    operation.copy_result(library.address(output))
    return output


def reducescatter(
    library: ArrayAdapter,
    array: Array,
    name: str | None = None,
    op: int = specs.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
    wait: bool = True,
    wire: str = "",
) -> Any:
    group = group_of(process_set)
    source = library.dense(array, False)
    kind = Kind.REDUCESCATTER
    spec = scatter_spec(library, source, op, prescale, postscale, wire)
    each, extra = divmod(source.shape[0], len(ranks_of(process_set)))
    output = library.empty(source, (each + (group_rank(process_set) < extra), *source.shape[1:]))

    def finish(operation: _core.Handle) -> Array:
        return library.result(array, output)

    return _start(group, kind, spec, name, source.shape, library, source, output, finish, wait)


def scatter_spec(
    library: ArrayAdapter, source: Array, op: int, prescale: float, postscale: float, wire: str
) -> _core.CollectiveSpec:
    op = specs.op_of(None, op)
    if op in list(specs.ReduceOp) and op not in (specs.Average, specs.Sum):
        raise RondelError(f"reducescatter takes Sum or Average, not {specs.ReduceOp(op).name}")
    if not source.shape:
        raise ValueError("reducescatter splits the first dimension, but a scalar has none")
    options = op, *_checks.factors(prescale, postscale), "auto", wire
    return specs.reduction(Kind.REDUCESCATTER, library, source.dtype, *options)


def transfer(
    library: ArrayAdapter,
    array: Array,
    peer: int,
    name: str | None,
    process_set: ProcessSet,
    sends: bool,
    wait: bool,
) -> Any:
    """A send gives `None`. Messages with one name, or none, keep their order."""
    argument = "dst" if sends else "src"
    peer, own = ranks_of(process_set)[to_group_rank(process_set, peer, argument)], world.rank()
    if peer == own:
        raise ValueError(f"{argument} is {peer}, which is this rank itself")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, not {name!r}")
    sender, receiver = (own, peer) if sends else (peer, own)
    source = library.dense(array, not sends)
    spec = specs.movement(Kind.TRANSFER, library, source.dtype, int(sender > receiver))
    label = ("" if name is None else f'"{name}" ') + f"from rank {sender} to rank {receiver}"
    if process_set.process_set_id:
        label += f" in process set {process_set.process_set_id}"

    def finish(operation: _core.Handle) -> Array:
        if not sends and source is not array:
            library.store(array, source)
        return None if sends else array

    group, shape = world.current().groups.pair(peer), source.shape
    return _start(group, None, spec, label, shape, library, source, source, finish, wait)


def start_averaging_with(library: ArrayAdapter, dense: Array, peer: int, name: str) -> int:
    """In place, between this rank and one other, which needs no process set."""
    group, kind = world.current().groups.pair(peer), _ALLREDUCE
    spec = specs.reduction(kind, library, dense.dtype, specs.Average, 1.0, 1.0, "ring", "")
    return _same_shape(group, kind, spec, name, library, dense, dense, True, False)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until every rank has called it. Asynchronous calls need not have finished."""
    _meet(group_of(process_set), _BARRIER, None)


def join(process_set: ProcessSet) -> int:
    """Returns the last rank to join."""
    group, gpu = group_of(process_set), world.current().gpu
    # The zeros that a rank gives are made on Rondel's own stream, so any stream will do here.
    stream = None if gpu is None else gpu[1].stream(0, guards_memory=True)
    return ranks_of(process_set)[_meet(group, _JOIN, stream).last_to_join]


def _meet(
    group: _core.Group, spec: _core.CollectiveSpec, stream: _core.Stream | None
) -> _core.Handle:
    earlier = handles.claims(group)
    operation = group.start(spec, None, (0,), 0, 0, None, True, stream)
    for claim in earlier:
        handles.release(claim)
    if world.current().gpu is not None:  # as on the host, earlier results are there to be read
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
    library: ArrayAdapter,
    array: Array,
    source: Array,
    in_place: bool,
    wait: bool,
) -> Any:
    output = source if in_place else library.empty(source, None)

    def finish(operation: _core.Handle) -> Array:
        if not in_place:
            return library.result(array, output)
        if source is not array:
            library.store(array, source)
        return array

    return _start(group, kind, spec, name, source.shape, library, source, output, finish, wait)


def _start(
    group: _core.Group,
    kind: Kind | None,
    spec: _core.CollectiveSpec,
    name: str | None,
    shape: Sequence[int],
    library: ArrayAdapter,
    source: Array,
    output: Array,
    finish: handles.Finish,
    wait: bool,
    splits: list[int] | None = None,
) -> Any:
    """With no `kind`, the name may be in flight already."""
    addresses = library.address(source), library.address(output)
    stream = library.stream(source)
    claim = None if name is None or kind is None else handles.claim(group, kind, name)
    try:
        arguments = spec, name, shape, *addresses, (source, output), wait, stream
        operation = (
            group.start(*arguments) if splits is None else group.start_alltoall(*arguments, splits)
        )
    except BaseException:
        handles.release(claim)
        raise
    if not wait:
        current = None if stream is None else partial(library.stream, source, output, like=stream)
        return handles.register(operation, finish, claim, current)
    handles.release(claim)
    return finish(operation)
