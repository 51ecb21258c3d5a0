"""The collectives on tensors, with Horovod's signatures. The plain forms are differentiable."""

import torch

from rondel import _collectives
from rondel._process_sets import ProcessSet, global_process_set
from rondel._recipes import Average, op_of
from rondel.torch import _differentiable
from rondel.torch._tensors import LIBRARY
from rondel.torch.compression import Compression, Compressor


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
    return _differentiable.broadcast(tensor, root_rank, name, process_set)


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`broadcast` in place. Returns `tensor`."""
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
