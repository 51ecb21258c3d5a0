"""The collectives on tensors, with Horovod's signatures. The plain forms are differentiable."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from rondel import (
    Adasum,
    Average,
    HorovodInternalError,
    Max,
    Min,
    ProcessSet,
    Product,
    Sum,
    _collectives,
    add_process_set,
    alltoall_async,
    barrier,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    global_process_set,
    gloo_built,
    gloo_enabled,
    grouped_allgather_async,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter_async,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    poll,
    rank,
    recv,
    recv_async,
    remove_process_set,
    rocm_built,
    send,
    send_async,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
    synchronize,
)
from rondel._collectives.specs import op_of
from rondel._core import Kind
from rondel.torch._comm import differentiable, sparse
from rondel.torch._comm.fast_path import shortcut
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._training.join import join
from rondel.torch.compression import Compression, Compressor

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "recv",
    "recv_async",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "send",
    "send_async",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]


@shortcut(Kind.ALLREDUCE)
def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> torch.Tensor:
    """Returns the element-wise reduction of every rank's tensor: by default, the average.

    Each rank's values are multiplied by `prescale_factor` first, and the result by
    `postscale_factor`. Every rank gets the same bits.
    """
    options = op_of(average, op), prescale_factor, postscale_factor, process_set, algorithm
    return differentiable.compressed(differentiable.allreduce, compression, tensor, name, *options)


@shortcut(Kind.ALLREDUCE, in_place=True)
def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> torch.Tensor:
    """`allreduce` in place. Returns `tensor`."""
    op = op_of(average, op)
    return _collectives.allreduce(
        ADAPTER,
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
    tensor: torch.Tensor,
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
        ADAPTER,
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
    tensor: torch.Tensor,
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
        ADAPTER,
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


@shortcut(Kind.ALLGATHER)
def allgather(
    tensor: torch.Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns all ranks' tensors joined along the first dimension, whose length may differ."""
    return differentiable.allgather(tensor, name, process_set)


def allgather_async(
    tensor: torch.Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an `allgather`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.allgather(ADAPTER, tensor, name, process_set, wait=False)


@shortcut(Kind.BROADCAST)
def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns the root's tensor. Every rank must pass the same shape and dtype."""
    return differentiable.broadcast(tensor, root_rank, name, process_set)


@shortcut(Kind.BROADCAST, in_place=True)
def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`broadcast` in place. Returns `tensor`."""
    return _collectives.broadcast(
        ADAPTER, tensor, root_rank, name, process_set, in_place=True, wait=True
    )


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.broadcast(
        ADAPTER, tensor, root_rank, name, process_set, in_place=False, wait=False
    )


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast` in place. Leave `tensor` alone until the handle is synchronized."""
    return _collectives.broadcast(
        ADAPTER, tensor, root_rank, name, process_set, in_place=True, wait=False
    )


@shortcut(Kind.REDUCESCATTER)
def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """Returns this rank's rows of the sum or average of every rank's tensor.

    If the rows do not divide evenly, the first ranks get one more.
    """
    options = op, prescale_factor, postscale_factor, process_set
    return differentiable.compressed(
        differentiable.reducescatter, compression, tensor, name, *options
    )


def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts a `reducescatter`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.reducescatter(
        ADAPTER, tensor, name, op, prescale_factor, postscale_factor, process_set, wait=False
    )


@shortcut(Kind.ALLTOALL)
def alltoall(
    tensor: torch.Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to each rank r, by default equally many, and returns those that came.

    If `splits` is given, it returns a pair: the rows, and how many came from each rank.
    """
    pair = differentiable.alltoall(tensor, splits, name, process_set)
    return pair[0] if splits is None else pair


def grouped_allreduce(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """`allreduce` of each tensor. Those of one dtype travel as one operation."""
    options = op_of(average, op), prescale_factor, postscale_factor, process_set
    return differentiable.all_compressed(
        differentiable.grouped_allreduce, compression, tensors, name, *options
    )


def grouped_allgather(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> tuple[torch.Tensor, ...]:
    """`allgather` of each tensor."""
    return differentiable.grouped_allgather(tensors, name, process_set)


def grouped_reducescatter(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    """`reducescatter` of each tensor."""
    options = op, prescale_factor, postscale_factor, process_set
    return differentiable.all_compressed(
        differentiable.grouped_reducescatter, compression, tensors, name, *options
    )


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Starts the sum or average of sparse tensors, and returns a function that waits for it."""
    return sparse.start_allreduce(tensor, name, op, process_set)
