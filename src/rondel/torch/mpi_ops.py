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
    _world,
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
from rondel._recipes import op_of
from rondel.torch import _differentiable, _shortcuts, _sparse
from rondel.torch._join import join
from rondel.torch._tensors import LIBRARY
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


def _try(shortcut: Callable, tensor: torch.Tensor, option: Any, process_set: ProcessSet) -> Any:
    """The allreduces have this written out, since one more call would cost them a tenth."""
    if (world := _world.active) and process_set is global_process_set:
        return shortcut(world.group, tensor, option, "auto")
    return None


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
    world = _world.active
    if (
        world
        and average is name is None
        and compression is Compression.none
        and prescale_factor == 1 == postscale_factor
        and process_set is global_process_set
    ):
        how = world.settings.algorithm if algorithm is None else algorithm
        if (result := _shortcuts.allreduce(world.group, tensor, op, how)) is not None:
            return result
    options = op_of(average, op), prescale_factor, postscale_factor, process_set, algorithm
    return _differentiable.compressed(
        _differentiable.allreduce, compression, tensor, name, *options
    )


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
    world = _world.active
    if (
        world
        and average is name is None
        and prescale_factor == 1 == postscale_factor
        and process_set is global_process_set
    ):
        how = world.settings.algorithm if algorithm is None else algorithm
        if _shortcuts.allreduce_(world.group, tensor, op, how) is not None:
            return tensor
    op = op_of(average, op)
    return _collectives.allreduce(
        LIBRARY,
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
        LIBRARY,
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
        LIBRARY,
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
    tensor: torch.Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns all ranks' tensors joined along the first dimension, whose length may differ."""
    if (
        name is None
        and (result := _try(_shortcuts.allgather, tensor, None, process_set)) is not None
    ):
        return result
    return _differentiable.allgather(tensor, name, process_set)


def allgather_async(
    tensor: torch.Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an `allgather`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.allgather(LIBRARY, tensor, name, process_set, wait=False)


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns the root's tensor. Every rank must pass the same shape and dtype."""
    if (
        name is None
        and (result := _try(_shortcuts.broadcast, tensor, root_rank, process_set)) is not None
    ):
        return result
    return _differentiable.broadcast(tensor, root_rank, name, process_set)


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`broadcast` in place. Returns `tensor`."""
    if (
        name is None
        and (result := _try(_shortcuts.broadcast_, tensor, root_rank, process_set)) is not None
    ):
        return result
    return _collectives.broadcast(
        LIBRARY, tensor, root_rank, name, process_set, in_place=True, wait=True
    )


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast`. Leave `tensor` unchanged until the handle is synchronized."""
    return _collectives.broadcast(
        LIBRARY, tensor, root_rank, name, process_set, in_place=False, wait=False
    )


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `broadcast` in place. Leave `tensor` alone until the handle is synchronized."""
    return _collectives.broadcast(
        LIBRARY, tensor, root_rank, name, process_set, in_place=True, wait=False
    )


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
    is_usual = (
        name is None
        and compression is Compression.none
        and prescale_factor == 1 == postscale_factor
    )
    if is_usual and (result := _try(_shortcuts.reducescatter, tensor, op, process_set)) is not None:
        return result
    options = op, prescale_factor, postscale_factor, process_set
    return _differentiable.compressed(
        _differentiable.reducescatter, compression, tensor, name, *options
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
        LIBRARY, tensor, name, op, prescale_factor, postscale_factor, process_set, wait=False
    )


def alltoall(
    tensor: torch.Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to each rank r, by default equally many, and returns those that came.

    If `splits` is given, it returns a pair: the rows, and how many came from each rank.
    """
    if (
        name is splits is None
        and (result := _try(_shortcuts.alltoall, tensor, None, process_set)) is not None
    ):
        return result
    pair = _differentiable.alltoall(tensor, splits, name, process_set)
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
    return _differentiable.all_compressed(
        _differentiable.grouped_allreduce, compression, tensors, name, *options
    )


def grouped_allgather(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> tuple[torch.Tensor, ...]:
    """`allgather` of each tensor."""
    return _differentiable.grouped_allgather(tensors, name, process_set)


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
    return _differentiable.all_compressed(
        _differentiable.grouped_reducescatter, compression, tensors, name, *options
    )


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Starts the sum or average of sparse tensors, and returns a function that waits for it."""
    return _sparse.start_allreduce(tensor, name, op, process_set)
