"""The public collectives, with Horovod's signatures, on the arrays of any library.

`rondel.torch` exports these same functions, except where it adds a gradient or compression.
"""

import importlib.util
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

from rondel._arrays.adapter import Array, adapter_of
from rondel._collectives import grouped, ops, rooted, transfers
from rondel._collectives.handles import synchronize
from rondel._collectives.shortcuts import shortcut
from rondel._collectives.specs import Average, op_of
from rondel._core import Kind
from rondel._errors import RondelError
from rondel._interface import build_info
from rondel._interface.lifecycle import init
from rondel._runtime import gpu, world
from rondel._runtime.process_sets import ProcessSet, global_process_set, group_of

Given = TypeVar("Given")


@shortcut(Kind.ALLREDUCE)
def allreduce(
    tensor: Array,
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
    out: Array | None = None,
) -> Array:
    """Return the element-wise reduction of every rank's tensor: by default, the average.

    Every rank gets the same bits. The arguments are those of `rondel.torch.allreduce`, except that
    there is no `compression`.
    """
    adapter, op = adapter_of(tensor), op_of(average, op)
    pre, post = prescale_factor, postscale_factor
    return ops.allreduce(
        adapter, tensor, name, op, pre, post, process_set, algorithm=algorithm, out=out
    )


@shortcut(Kind.ALLREDUCE)
def allreduce_(
    tensor: Given,
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> Given:
    """Run an `allreduce` in place, and return `tensor`."""
    adapter, op = adapter_of(tensor), op_of(average, op)
    pre, post = prescale_factor, postscale_factor
    return ops.allreduce(
        adapter, tensor, name, op, pre, post, process_set, algorithm=algorithm, in_place=True
    )


@shortcut(Kind.ALLREDUCE)
def allreduce_async(
    tensor: Array,
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
    out: Array | None = None,
) -> int:
    """Start an `allreduce`. Leave `tensor` unchanged until the handle is synchronized."""
    adapter, op = adapter_of(tensor), op_of(average, op)
    pre, post = prescale_factor, postscale_factor
    return ops.allreduce(
        adapter, tensor, name, op, pre, post, process_set, algorithm=algorithm, out=out, wait=False
    )


@shortcut(Kind.ALLREDUCE)
def allreduce_async_(
    tensor: Array,
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> int:
    """Start an `allreduce` in place. Leave `tensor` alone until the handle is synchronized."""
    adapter, op = adapter_of(tensor), op_of(average, op)
    pre, post = prescale_factor, postscale_factor
    return ops.allreduce(
        adapter,
        tensor,
        name,
        op,
        pre,
        post,
        process_set,
        algorithm=algorithm,
        in_place=True,
        wait=False,
    )


@shortcut(Kind.ALLGATHER)
def allgather(
    tensor: Array,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Array:
    """Return all ranks' tensors joined along the first dimension, whose length may differ."""
    return ops.allgather(adapter_of(tensor), tensor, name, process_set, out=out)


def allgather_async(
    tensor: Array,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> int:
    """Start an `allgather`. Leave `tensor` unchanged until the handle is synchronized."""
    return ops.allgather(adapter_of(tensor), tensor, name, process_set, out=out, wait=False)


@shortcut(Kind.BROADCAST)
def broadcast(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Array:
    """Return the root's tensor. Every rank must pass the same shape and dtype."""
    return ops.broadcast(adapter_of(tensor), tensor, root_rank, name, process_set, out=out)


@shortcut(Kind.BROADCAST)
def broadcast_(
    tensor: Given,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Given:
    """Run a `broadcast` in place, and return `tensor`."""
    return ops.broadcast(adapter_of(tensor), tensor, root_rank, name, process_set, in_place=True)


@shortcut(Kind.BROADCAST)
def broadcast_async(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> int:
    """Start a `broadcast`. Leave `tensor` unchanged until the handle is synchronized."""
    return ops.broadcast(
        adapter_of(tensor), tensor, root_rank, name, process_set, out=out, wait=False
    )


@shortcut(Kind.BROADCAST)
def broadcast_async_(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast` in place. Leave `tensor` alone until the handle is synchronized."""
    return ops.broadcast(
        adapter_of(tensor), tensor, root_rank, name, process_set, in_place=True, wait=False
    )


@shortcut(Kind.REDUCESCATTER)
def reducescatter(
    tensor: Array,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Array | None = None,
) -> Array:
    """Return this rank's rows of the reduction of every rank's tensor.

    If the rows do not divide evenly, the first ranks get one more.
    """
    adapter, pre, post = adapter_of(tensor), prescale_factor, postscale_factor
    return ops.reducescatter(adapter, tensor, name, op, pre, post, process_set, out=out)


def reducescatter_async(
    tensor: Array,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Array | None = None,
) -> int:
    """Start a `reducescatter`. Leave `tensor` unchanged until the handle is synchronized."""
    adapter, pre, post = adapter_of(tensor), prescale_factor, postscale_factor
    return ops.reducescatter(adapter, tensor, name, op, pre, post, process_set, out=out, wait=False)


@shortcut(Kind.ALLTOALL)
def alltoall(
    tensor: Array,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Any:
    """Send `splits[r]` rows to each rank r, by default equally many, and return the rows that came.

    If `splits` is given, the result is a pair: the rows, and how many came from each rank.
    """
    pair = ops.alltoall(adapter_of(tensor), tensor, splits, name, process_set, out=out)
    return pair[0] if splits is None else pair


def alltoall_async(
    tensor: Array,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> int:
    """Start an `alltoall`, whose result is always the pair. Leave `tensor` unchanged till then."""
    return ops.alltoall(adapter_of(tensor), tensor, splits, name, process_set, out=out, wait=False)


def reduce(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Array:
    """Return the reduction of every rank's tensor on the root, and an empty array on the others."""
    adapter, pre, post = adapter_of(tensor), prescale_factor, postscale_factor
    return rooted.reduce(adapter, tensor, root_rank, name, op, pre, post, process_set, out=out)


def reduce_async(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> int:
    """Start a `reduce`. Leave `tensor` unchanged until the handle is synchronized."""
    adapter, pre, post = adapter_of(tensor), prescale_factor, postscale_factor
    return rooted.reduce(
        adapter, tensor, root_rank, name, op, pre, post, process_set, out=out, wait=False
    )


def gather(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Array:
    """Return all ranks' rows on the root, as `allgather` joins them, and no rows on the others."""
    return rooted.gather(adapter_of(tensor), tensor, root_rank, name, process_set, out=out)


def gather_async(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> int:
    """Start a `gather`. Leave `tensor` unchanged until the handle is synchronized."""
    adapter = adapter_of(tensor)
    return rooted.gather(adapter, tensor, root_rank, name, process_set, out=out, wait=False)


def scatter(
    tensor: Array,
    root_rank: int,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Array:
    """Return this rank's rows of the root's tensor.

    Rank r gets the root's `splits[r]` rows. By default the rows are divided as by `reducescatter`.
    The other ranks' tensors give only the dtype and the shape of a row, so they may have no rows.
    """
    adapter = adapter_of(tensor)
    return rooted.scatter(adapter, tensor, root_rank, splits, name, process_set, out=out)


def scatter_async(
    tensor: Array,
    root_rank: int,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> int:
    """Start a `scatter`. Leave `tensor` unchanged until the handle is synchronized."""
    adapter = adapter_of(tensor)
    return rooted.scatter(
        adapter, tensor, root_rank, splits, name, process_set, out=out, wait=False
    )


def send(
    tensor: Array, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> None:
    """Send `tensor` to rank `dst`, waiting until that rank has called `recv`."""
    transfers.transfer(adapter_of(tensor), tensor, dst, name, process_set, sends=True)


def send_async(
    tensor: Array, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `send`. Leave `tensor` unchanged until the handle is synchronized."""
    return transfers.transfer(
        adapter_of(tensor), tensor, dst, name, process_set, sends=True, wait=False
    )


def recv(
    tensor: Given, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Given:
    """Fill `tensor` with what rank `src` sends, which has its shape and dtype, and return it."""
    return transfers.transfer(adapter_of(tensor), tensor, src, name, process_set, sends=False)


def recv_async(
    tensor: Array, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `recv`. Leave `tensor` alone until the handle is synchronized."""
    return transfers.transfer(
        adapter_of(tensor), tensor, src, name, process_set, sends=False, wait=False
    )


def recv_any(
    tensor: Array, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Fill `tensor` with the next message of this name from any rank, and return that rank."""
    return synchronize(recv_any_async(tensor, name, process_set))


def recv_any_async(
    tensor: Array, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `recv_any`. Leave `tensor` alone until the handle is synchronized."""
    return transfers.start_receiving_from_any(adapter_of(tensor), tensor, name, process_set)


def grouped_allreduce(
    tensors: Iterable[Array],
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Iterable[Array] | None = None,
) -> list[Array]:
    """Return the `allreduce` of each tensor. Tensors of one dtype travel as one operation."""
    op, pre, post = op_of(average, op), prescale_factor, postscale_factor
    handle = grouped_allreduce_async(tensors, None, name, op, pre, post, process_set, out=out)
    return list(synchronize(handle))


def grouped_allreduce_(
    tensors: Iterable[Array],
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Array, ...]:
    """Run a `grouped_allreduce` in place, and return the tensors."""
    op, pre, post = op_of(average, op), prescale_factor, postscale_factor
    handle = grouped_allreduce_async_(tensors, None, name, op, pre, post, process_set)
    return synchronize(handle)


def grouped_allreduce_async(
    tensors: Iterable[Array],
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Iterable[Array] | None = None,
) -> int:
    """Start a `grouped_allreduce`, whose result is a tuple."""
    op, pre, post = op_of(average, op), prescale_factor, postscale_factor
    return grouped.start_allreduce(tensors, name, op, pre, post, process_set, out=out)


def grouped_allreduce_async_(
    tensors: Iterable[Array],
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce` in place. Leave the tensors alone until it is synchronized."""
    op, pre, post = op_of(average, op), prescale_factor, postscale_factor
    return grouped.start_allreduce(tensors, name, op, pre, post, process_set, in_place=True)


def grouped_allgather(
    tensors: Iterable[Array],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Iterable[Array] | None = None,
) -> tuple[Array, ...]:
    """Return the `allgather` of each tensor."""
    return synchronize(grouped_allgather_async(tensors, name, process_set, out=out))


def grouped_allgather_async(
    tensors: Iterable[Array],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Iterable[Array] | None = None,
) -> int:
    """Start a `grouped_allgather`. Leave the tensors unchanged until it is synchronized."""
    return grouped.start_allgather(tensors, name, process_set, out=out)


def grouped_reducescatter(
    tensors: Iterable[Array],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Iterable[Array] | None = None,
) -> list[Array]:
    """Return the `reducescatter` of each tensor."""
    pre, post = prescale_factor, postscale_factor
    return list(
        synchronize(grouped_reducescatter_async(tensors, name, op, process_set, pre, post, out=out))
    )


def grouped_reducescatter_async(
    tensors: Iterable[Array],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Iterable[Array] | None = None,
) -> int:
    """Start a `grouped_reducescatter`. Leave the tensors unchanged until it is synchronized."""
    pre, post = prescale_factor, postscale_factor
    return grouped.start_reducescatter(tensors, name, op, pre, post, process_set, out=out)


def join(device: int = -1, *, process_set: ProcessSet = global_process_set) -> int:
    """Wait until every rank has called `join`, and return the last rank that did.

    Meanwhile the other ranks' allreduces leave this rank out. `device` is the number of this rank's
    GPU, which is needed only if the rank has not used the GPU yet.
    """
    group_of(process_set)
    if operator.index(device) >= 0 and world.current().gpu is None and build_info.cuda_built():
        gpu.attach(device)
    return ops.join(process_set)


def select_gpu() -> Any:
    """Call `init()`, make this rank's own GPU the current one for CuPy, and return that GPU."""
    if importlib.util.find_spec("cupy") is None:
        raise RondelError(
            "rondel.select_gpu needs CuPy, which the extras cuda12 and cuda13 bring. For torch, "
            "call rondel.torch.select_gpu."
        )
    from rondel._arrays import cupy_adapter

    init()
    return cupy_adapter.select_gpu()
