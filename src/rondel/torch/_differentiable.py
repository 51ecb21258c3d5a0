"""The blocking collectives, with Horovod's gradients. Each backward pass is a collective too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rondel import _collectives
from rondel._process_sets import ProcessSet
from rondel._recipes import Average, Sum
from rondel.torch._tensors import LIBRARY
from rondel.torch.compression import _wire_of


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, run: Callable, gradient: Callable) -> Tensor:
        ctx.gradient = gradient
        return run(tensor)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient(incoming), None, None


def _apply(tensor: Tensor, run: Callable[[Tensor], Tensor], gradient: Callable) -> Tensor:
    if getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
        return _Collective.apply(tensor, run, gradient)
    return run(tensor)


def compressed(collective: Callable, compression: Any, tensor: Tensor, *options: Any) -> Tensor:
    wire = _wire_of(compression)
    if wire is not None:
        return collective(tensor, *options, wire)
    smaller, context = compression.compress(tensor)
    return compression.decompress(collective(smaller, *options, ""), context)


def allreduce(
    tensor: Tensor,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    algorithm: str | None,
    wire: str,
) -> Tensor:
    options = op, prescale, postscale, process_set, algorithm
    if not getattr(tensor, "requires_grad", False):
        return _collectives.allreduce(LIBRARY, tensor, name, *options, False, True, wire)
    return _apply(
        tensor,
        lambda own: _collectives.allreduce(LIBRARY, own, name, *options, False, True, wire),
        lambda incoming: allreduce(incoming, None, *options, wire),
    )


def _average(tensor: Tensor, process_set: ProcessSet) -> Tensor:
    return allreduce(tensor, None, Average, 1.0, 1.0, process_set, None, "")


def allgather(tensor: Tensor, name: str | None, process_set: ProcessSet) -> Tensor:
    rows: list[int] = []
    shape = getattr(tensor, "shape", ())
    return _apply(
        tensor,
        lambda own: _collectives.allgather(LIBRARY, own, name, process_set, True, rows),
        lambda incoming: (
            _average(incoming, process_set).split(rows)[process_set.rank()].view(shape)
        ),
    )


def broadcast(tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet) -> Tensor:
    def gradient(incoming: Tensor) -> Tensor:
        mean = _average(incoming, process_set)
        is_root = _collectives.root_in(process_set, root_rank) == process_set.rank()
        # Unlike new zeros, these stay in the graph, so that every rank can differentiate again.
        return mean if is_root else mean.masked_fill(mean.new_ones((), dtype=torch.bool), 0)

    return _apply(
        tensor,
        lambda own: _collectives.broadcast(LIBRARY, own, root_rank, name, process_set, False, True),
        gradient,
    )


def reducescatter(
    tensor: Tensor,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    wire: str,
) -> Tensor:
    def gradient(incoming: Tensor) -> Tensor:
        factor = prescale * postscale * (process_set.size() if op == Sum else 1)
        return allgather(incoming * factor, None, process_set)

    options = op, prescale, postscale, process_set
    return _apply(
        tensor,
        lambda own: _collectives.reducescatter(LIBRARY, own, name, *options, True, wire),
        gradient,
    )
