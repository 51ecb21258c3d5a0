"""Each collective once, for any array library. Horovod's many spellings are thin lines over these.

With `wait`, a function returns the result; without, a handle for `synchronize`.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from rondel import _core, _handles, _recipes, _world
from rondel._arrays import Array, Library
from rondel._core import Kind
from rondel._errors import RondelError
from rondel._process_sets import ProcessSet, global_process_set, group_of

_ALLREDUCE = Kind.ALLREDUCE
_BARRIER = _core.Recipe(Kind.BARRIER)


def allreduce(
    library: Library,
    array: Array,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    algorithm: str | None,
    in_place: bool,
    wait: bool,
    wire: str = "",
) -> Any:
    group = group_of(process_set)
    source = library.dense(array, in_place)
    if algorithm is None:
        algorithm = _world.current().settings.algorithm
    recipe = _recipes.reduction(
        _ALLREDUCE, library, source.dtype, op, float(prescale), float(postscale), algorithm, wire
    )
    if wait and name is None and source is array:  # where microseconds count
        shape, address, stream = source.shape, library.address(source), library.stream(source)
        if in_place:
            group.start(recipe, None, shape, address, address, source, True, stream)
            return array
        output = library.empty(source, None)
        owners = source, output
        group.start(recipe, None, shape, address, library.address(output), owners, True, stream)
        return output
    return _same_shape(group, _ALLREDUCE, recipe, name, library, array, source, in_place, wait)


def broadcast(
    library: Library,
    array: Array,
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
    in_place: bool,
    wait: bool,
) -> Any:
    group = group_of(process_set)
    source = library.dense(array, in_place)
    root = root_in(process_set, root_rank)
    recipe = _recipes.movement(Kind.BROADCAST, library, source.dtype, root)
    return _same_shape(group, Kind.BROADCAST, recipe, name, library, array, source, in_place, wait)


def allgather(
    library: Library,
    array: Array,
    name: str | None,
    process_set: ProcessSet,
    wait: bool,
    rows: list[int] | None = None,
) -> Any:
    """Fills `rows`, if given, with how many each rank gave."""
    group = group_of(process_set)
    source = library.dense(array, False)
    recipe = _recipes.movement(Kind.ALLGATHER, library, source.dtype)
    own, *rest = shape = tuple(source.shape) or (1,)
    guess = library.empty(source, (own * process_set.size(), *rest))

    def finish(operation: _core.Handle) -> Array:
        if rows is not None:
            rows[:] = operation.rows
        output, total = guess, sum(operation.rows)
        if total != guess.shape[0]:
            output = library.empty(source, (total, *rest))
            operation.copy_result(library.address(output))
        return library.result(array, output)

    return _start(group, Kind.ALLGATHER, recipe, name, shape, library, source, guess, finish, wait)


def reducescatter(
    library: Library,
    array: Array,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    wait: bool,
    wire: str = "",
) -> Any:
    group = group_of(process_set)
    source = library.dense(array, False)
    kind = Kind.REDUCESCATTER
    factors = float(prescale), float(postscale)
    recipe = _recipes.reduction(kind, library, source.dtype, op, *factors, "auto", wire)
    if op not in (_recipes.Average, _recipes.Sum):
        raise RondelError(f"reducescatter takes Sum or Average, not {_recipes.ReduceOp(op).name}")
    if not source.shape:
        raise ValueError("reducescatter splits the first dimension, but a scalar has none")
    each, extra = divmod(source.shape[0], process_set.size())
    output = library.empty(source, (each + (process_set.rank() < extra), *source.shape[1:]))

    def finish(operation: _core.Handle) -> Array:
        return library.result(array, output)

    return _start(group, kind, recipe, name, source.shape, library, source, output, finish, wait)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until every rank has called it. Asynchronous calls need not have finished."""
    group = group_of(process_set)
    earlier = _handles.claims(group)
    group.start(_BARRIER, None, (0,), 0, 0, None, True)
    for claim in earlier:
        _handles.release(claim)
    if _world.current().gpu is not None:  # as on the host, earlier results are there to be read
        _handles.order_after_finished()


def root_in(process_set: ProcessSet, root_rank: int) -> int:
    """The place in the set of a rank of the job."""
    try:
        root = operator.index(root_rank)
    except TypeError:
        raise TypeError(f"root_rank must be an integer, not {root_rank!r}") from None
    if not 0 <= root < process_set.size():
        raise ValueError(f"root_rank is {root}, but the ranks are 0 to {process_set.size() - 1}")
    return root


def _same_shape(
    group: _core.Group,
    kind: Kind,
    recipe: _core.Recipe,
    name: str | None,
    library: Library,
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

    return _start(group, kind, recipe, name, source.shape, library, source, output, finish, wait)


def _start(
    group: _core.Group,
    kind: Kind,
    recipe: _core.Recipe,
    name: str | None,
    shape: Sequence[int],
    library: Library,
    source: Array,
    output: Array,
    finish: _handles.Finish,
    wait: bool,
) -> Any:
    addresses = library.address(source), library.address(output)
    stream = library.stream(source)
    claim = None if name is None else _handles.claim(group, kind, name)
    try:
        operation = group.start(recipe, name, shape, *addresses, (source, output), wait, stream)
    except BaseException:
        _handles.release(claim)
        raise
    if not wait:
        current = None if stream is None else partial(library.stream, source, output, like=stream)
        return _handles.register(operation, finish, claim, current)
    _handles.release(claim)
    return finish(operation)
