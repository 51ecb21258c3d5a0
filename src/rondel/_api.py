"""The collectives on arrays of any library, with Horovod's signatures."""

import importlib.util
from typing import Any

from rondel import _collectives
from rondel._arrays import Array, library_of
from rondel._errors import RondelError
from rondel._lifecycle import init
from rondel._process_sets import ProcessSet, global_process_set
from rondel._recipes import Average, op_of


def allreduce(
    tensor: Array,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> Array:
    """Returns the element-wise reduction of every rank's tensor: by default, the average.

    Each rank's values are multiplied by `prescale_factor` first, and the result by
    `postscale_factor`. Every rank gets the same bits.
    """
    op = op_of(average, op)
    return _collectives.allreduce(
        library_of(tensor),
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
        algorithm,
        in_place=False,
        wait=True,
    )


def allreduce_(
    tensor: Array,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> Array:
    """`allreduce` in place. Returns `tensor`."""
    op = op_of(average, op)
    return _collectives.allreduce(
        library_of(tensor),
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
        algorithm,
        in_place=True,
        wait=True,
    )


def allreduce_async(
    tensor: Array,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> int:
    """Starts an `allreduce`. Leave `tensor` unchanged until the handle is synchronized."""
    op = op_of(average, op)
    return _collectives.allreduce(
        library_of(tensor),
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
        algorithm,
        in_place=False,
        wait=False,
    )


def allreduce_async_(
    tensor: Array,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> int:
    """Starts an `allreduce` in place. Leave `tensor` alone until the handle is synchronized."""
    op = op_of(average, op)
    return _collectives.allreduce(
        library_of(tensor),
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
        algorithm,
        in_place=True,
        wait=False,
    )


def allgather(
    tensor: Array,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Returns all ranks' tensors joined along the first dimension, whose length may differ."""
    return _collectives.allgather(library_of(tensor), tensor, name, process_set, wait=True)


def allgather_async(
    tensor: Array,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an `allgather`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.allgather(library_of(tensor), tensor, name, process_set, wait=False)


def broadcast(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Returns the root's tensor. Every rank must pass the same shape and dtype."""
    return _collectives.broadcast(
        library_of(tensor), tensor, root_rank, name, process_set, in_place=False, wait=True
    )


def broadcast_(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """`broadcast` in place. Returns `tensor`."""
    return _collectives.broadcast(
        library_of(tensor), tensor, root_rank, name, process_set, in_place=True, wait=True
    )


def broadcast_async(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.broadcast(
        library_of(tensor), tensor, root_rank, name, process_set, in_place=False, wait=False
    )


def broadcast_async_(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast` in place. Leave `tensor` alone until the handle is synchronized."""
    return _collectives.broadcast(
        library_of(tensor), tensor, root_rank, name, process_set, in_place=True, wait=False
    )


def reducescatter(
    tensor: Array,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Array:
    """Returns this rank's rows of the sum or average of every rank's tensor.

    If the rows do not divide evenly, the first ranks get one more.
    """
    return _collectives.reducescatter(
        library_of(tensor),
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
        wait=True,
    )


def reducescatter_async(
    tensor: Array,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts a `reducescatter`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.reducescatter(
        library_of(tensor),
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
        wait=False,
    )


def select_gpu() -> Any:
    """Joins the job, makes this rank's own GPU the current one for CuPy, and returns it."""
    if importlib.util.find_spec("cupy") is None:
        raise RondelError(
            "rondel.select_gpu needs CuPy, which the extras cuda12 and cuda13 bring. For torch, "
            "call rondel.torch.select_gpu."
        )
    from rondel import _cupy

    init()
    return _cupy.select_gpu()
