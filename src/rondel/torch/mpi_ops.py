"""The collectives on tensors, with Horovod's signatures.

The blocking calls that return a new tensor are differentiable, and are defined here. The in-place
and asynchronous forms are those of the package `rondel`, which take any array.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from rondel._collectives import barrier
from rondel._collectives.handles import poll, synchronize
from rondel._collectives.specs import Adasum, Average, Max, Min, Product, Sum, op_of
from rondel._core import Kind
from rondel._errors import HorovodInternalError
from rondel._interface import collectives
from rondel._interface.build_info import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from rondel._interface.collectives import (
    allgather_async,
    allreduce_async,
    allreduce_async_,
    alltoall_async,
    broadcast_async,
    broadcast_async_,
    grouped_allgather_async,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter_async,
    recv,
    recv_async,
    reducescatter_async,
    send,
    send_async,
)
from rondel._interface.lifecycle import init, shutdown
from rondel._interface.process_sets import add_process_set, remove_process_set
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel._runtime.world import (
    cross_rank,
    cross_size,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
    start_timeline,
    stop_timeline,
)
from rondel.torch._comm import differentiable, sparse
from rondel.torch._comm.differentiable import ReduceOptions, all_compressed, compressed
from rondel.torch._comm.fast_path import shortcut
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

allreduce_ = shortcut(Kind.ALLREDUCE, in_place=True)(collectives.allreduce_)
broadcast_ = shortcut(Kind.BROADCAST, in_place=True)(collectives.broadcast_)


@shortcut(Kind.ALLREDUCE)
def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    algorithm: str | None = None,
) -> torch.Tensor:
    """Return the element-wise reduction of every rank's tensor: by default, the average.

    Every rank gets the same bits. The gradient is the same reduction of the incoming gradients.

    Args:
        average: This is Horovod's deprecated way to choose between `op=Average` and `op=Sum`.
        name: Calls with the same name are paired across ranks. Unnamed calls pair by their order.
        compression: The tensor travels in a smaller form, as with `Compression.fp16`.
        op: The reduction is `Average`, `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        prescale_factor: Each rank's values are multiplied by this factor before the reduction.
        postscale_factor: The result is multiplied by this factor.
        process_set: Only these ranks take part.
        algorithm: A name such as "ring" overrides the job's `RONDEL_ALGORITHM`.
    """
    op = op_of(average, op)
    how = ReduceOptions(process_set, op, prescale_factor, postscale_factor, algorithm)
    return compressed(differentiable.allreduce, compression, tensor, name, how)


@shortcut(Kind.ALLGATHER)
def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """Return all ranks' tensors joined along the first dimension, whose length may differ.

    The gradient is this rank's rows of the average of the incoming gradients.
    """
    return differentiable.allgather(tensor, name, process_set)


@shortcut(Kind.BROADCAST)
def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Return the tensor of `root_rank`, which is a rank of the job even in a process set.

    Every rank must pass the same shape and dtype. The gradient is the average of the incoming
    gradients on the root, and zero elsewhere.
    """
    return differentiable.broadcast(tensor, root_rank, name, process_set)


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
    """Return this rank's rows of the sum or average of every rank's tensor.

    If the rows do not divide evenly, the first ranks get one more. The gradient is a scaled
    `allgather`, and the arguments are those of `allreduce`.
    """
    how = ReduceOptions(process_set, op, prescale_factor, postscale_factor)
    return compressed(differentiable.reducescatter, compression, tensor, name, how)


@shortcut(Kind.ALLTOALL)
def alltoall(
    tensor: torch.Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to each rank r, by default equally many, and return the rows that came.

    If `splits` is given, the result is a pair: the rows, and how many came from each rank. The
    gradient sends the rows back.
    """
    pair = differentiable.alltoall(tensor, splits, name, process_set)
    return pair[0] if splits is None else pair


def grouped_allreduce(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,  # noqa: FBT001
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """Return the `allreduce` of each tensor. Tensors of one dtype travel as one operation."""
    how = ReduceOptions(process_set, op_of(average, op), prescale_factor, postscale_factor)
    return all_compressed(differentiable.grouped_allreduce, compression, tensors, name, how)


def grouped_allgather(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> tuple[torch.Tensor, ...]:
    """Return the `allgather` of each tensor."""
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
    """Return the `reducescatter` of each tensor."""
    how = ReduceOptions(process_set, op, prescale_factor, postscale_factor)
    return all_compressed(differentiable.grouped_reducescatter, compression, tensors, name, how)


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Start the sum or average of sparse tensors, and return a function that waits for it."""
    return sparse.start_allreduce(tensor, name, op, process_set)
