"""The collectives on arrays of any library, with Horovod's signatures."""

import importlib.util
import operator
from typing import Any

from rondel import _collectives
from rondel._arrays.adapter import Array, adapter_of
from rondel._collectives.specs import Average, op_of
from rondel._errors import RondelError
from rondel._interface import build_info
from rondel._interface.lifecycle import init
from rondel._runtime import gpu, world
from rondel._runtime.process_sets import ProcessSet, global_process_set, group_of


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
        adapter_of(tensor),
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
        adapter_of(tensor),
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
        adapter_of(tensor),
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
        adapter_of(tensor),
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
    return _collectives.allgather(adapter_of(tensor), tensor, name, process_set, wait=True)


def allgather_async(
    tensor: Array,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an `allgather`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.allgather(adapter_of(tensor), tensor, name, process_set, wait=False)


def broadcast(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Returns the root's tensor. Every rank must pass the same shape and dtype."""
    return _collectives.broadcast(
        adapter_of(tensor), tensor, root_rank, name, process_set, in_place=False, wait=True
    )


def broadcast_(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """`broadcast` in place. Returns `tensor`."""
    return _collectives.broadcast(
        adapter_of(tensor), tensor, root_rank, name, process_set, in_place=True, wait=True
    )


def broadcast_async(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.broadcast(
        adapter_of(tensor), tensor, root_rank, name, process_set, in_place=False, wait=False
    )


def broadcast_async_(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast` in place. Leave `tensor` alone until the handle is synchronized."""
    return _collectives.broadcast(
        adapter_of(tensor), tensor, root_rank, name, process_set, in_place=True, wait=False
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
        adapter_of(tensor),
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
        adapter_of(tensor),
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
        wait=False,
    )


def alltoall(
    tensor: Array,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to each rank r, by default equally many, and returns those that came.

    If `splits` is given, it returns a pair: the rows, and how many came from each rank.
    """
    pair = _collectives.alltoall(adapter_of(tensor), tensor, splits, name, process_set, wait=True)
    return pair[0] if splits is None else pair


def alltoall_async(
    tensor: Array,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an `alltoall`, whose result is always the pair. Leave `tensor` unchanged till then."""
    return _collectives.alltoall(adapter_of(tensor), tensor, splits, name, process_set, wait=False)


def send(
    tensor: Array, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> None:
    """Sends `tensor` to rank `dst`. It waits until that rank has called `recv`."""
    _collectives.transfer(adapter_of(tensor), tensor, dst, name, process_set, True, wait=True)


def send_async(
    tensor: Array, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `send`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.transfer(adapter_of(tensor), tensor, dst, name, process_set, True, False)


def recv(
    tensor: Array, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Array:
    """Fills `tensor` with what rank `src` sends, which has its shape and dtype, and returns it."""
    return _collectives.transfer(adapter_of(tensor), tensor, src, name, process_set, False, True)


def recv_async(
    tensor: Array, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `recv`. Leave `tensor` alone until the handle is synchronized."""
    return _collectives.transfer(adapter_of(tensor), tensor, src, name, process_set, False, False)


def join(device: int = -1, *, process_set: ProcessSet = global_process_set) -> int:
    """Waits until every rank has called it, and returns the last that did.

    Meanwhile this rank gives zeros to the others' allreduces. `device` is the number of its GPU, in
    case it has not used that yet.
    """
    group_of(process_set)
    if operator.index(device) >= 0 and world.current().gpu is None and build_info.cuda_built():
        gpu.attach(device)
    return _collectives.join(process_set)


def select_gpu() -> Any:
    """Joins the job, makes this rank's own GPU the current one for CuPy, and returns it."""
    if importlib.util.find_spec("cupy") is None:
        raise RondelError(
            "rondel.select_gpu needs CuPy, which the extras cuda12 and cuda13 bring. For torch, "
            "call rondel.torch.select_gpu."
        )
    from rondel._arrays import cupy_adapter

    init()
    return cupy_adapter.select_gpu()
