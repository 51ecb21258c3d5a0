"""Horovod's collectives for TensorFlow, with their gradients.

A call finds its tensor wherever it lies, and is matched by its place in the program. So the
arguments `device_dense`, `device_sparse` and `ignore_name_scope` have no effect.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from rondel._collectives.specs import Average, op_of
from rondel._core import Kind
from rondel._frameworks.tensorflow import COLLECTIVES, FRAMEWORK, as_tensorflows_errors
from rondel._functional import replica
from rondel._interface.basics import *  # noqa: F403
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set


def _one(tensor: Any) -> Any:
    return tensor if FRAMEWORK.is_sparse(tensor) else FRAMEWORK.tensor(tensor)


@as_tensorflows_errors()
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Return the reduction of every rank's tensor or `IndexedSlices`: by default, the average."""
    op, pre, post = op_of(average, op), prescale_factor, postscale_factor
    (result,) = grouped_allreduce(
        [tensor], None, "", "", compression, op, pre, post, process_set, name=name
    )
    return result


@as_tensorflows_errors()
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Return the `allreduce` of each tensor. Tensors of one dtype travel as one operation."""
    return COLLECTIVES.allreduce(
        list(map(_one, tensors)),
        op=op_of(average, op),
        name=name,
        compression=compression,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return all ranks' tensors joined along the first dimension, whose length may differ."""
    return grouped_allgather([tensor], name, process_set=process_set)[0]


@as_tensorflows_errors()
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Return the `allgather` of each tensor."""
    return COLLECTIVES.allgather(list(map(_one, tensors)), name=name, process_set=process_set)


@as_tensorflows_errors()
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return the root's tensor. Every rank must pass the same shape and dtype."""
    return COLLECTIVES.broadcast(_one(tensor), root_rank, name=name, process_set=process_set)


@as_tensorflows_errors()
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Give the variables the root's values, and return the variables."""
    variables = list(variables)
    COLLECTIVES.broadcast_variables(variables, root_rank, process_set, name=name)
    return variables


@as_tensorflows_errors()
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to each rank r, by default equally many, and return the rows that came.

    If `splits` is given, the result is a pair: the rows, and how many came from each rank.
    """
    call = COLLECTIVES.call(Kind.ALLTOALL, name, process_set)
    received, counts = FRAMEWORK.apply_with_rows(call, [FRAMEWORK.tensor(tensor)], splits)
    return received if splits is None else (received, counts)


@as_tensorflows_errors()
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = None,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Return this rank's rows of the reduction. If need be, the first ranks get one more."""
    return COLLECTIVES.reducescatter(
        _one(tensor),
        op=op,
        name=name,
        compression=compression,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )


def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Any = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """Return the `reducescatter` of each tensor."""
    pre, post = prescale_factor, postscale_factor
    return [
        reducescatter(t, "", compression, op, None, process_set, False, pre, post) for t in tensors
    ]


def join(*, process_set: ProcessSet = global_process_set) -> tf.Tensor:
    if not tf.executing_eagerly():
        raise RuntimeError("call join() after the loop, outside any tf.function")
    return tf.constant(replica.join(process_set=process_set))


join.__doc__ = replica.join.__doc__


# An elastic job starts its script again when its ranks change, so these can be constants.
def rank_op(name: str | None = None) -> tf.Tensor:
    """Return `rank()` as a tensor."""
    return tf.constant(world.rank())


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Return `local_rank()` as a tensor."""
    return tf.constant(world.local_rank())


def local_size_op(name: str | None = None) -> tf.Tensor:
    """Return `local_size()` as a tensor."""
    return tf.constant(world.local_size())


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return the size of the process set with this id, as a tensor."""
    if (ranks := _sets().get(process_set_id)) is None:
        raise ValueError(f"no process set has the id {process_set_id!r}")
    return tf.constant(len(ranks))


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return 1 if this rank is in the set and 0 if not, -1 before `init()`, -2 for no such set."""
    if not world.is_initialized():
        return tf.constant(-1)
    ranks = _sets().get(process_set_id)
    return tf.constant(-2 if ranks is None else int(world.rank() in ranks))


def _sets() -> dict[int, list[int]]:
    return {number: list(one.ranks) for number, one in world.known().groups.sets.items()}


_basics = SimpleNamespace(_get_process_set_ids_and_ranks=_sets)
"""Horovod's programs have no other way to list the process sets."""
