"""An alltoall that runs beside other work, in the forward pass and again in the backward pass.

The call is two nodes of the graph. Autograd runs later nodes first, so whatever was computed
between the start and the wait is differentiated while the gradient travels back.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rondel._collectives import handles, ops
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel.torch._comm.tensors import ADAPTER


def padded(gradient: Tensor, rows: int) -> Tensor:
    """Append zeros for the rows that an alltoall's splits left unsent."""
    unsent = rows - len(gradient)
    zeros = gradient.new_zeros(unsent, *gradient.shape[1:])
    return torch.cat([gradient, zeros]) if unsent else gradient


class _Transfer:
    """The state that the two nodes share."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.rows: list[int] = []
        self.handle = 0

    def send(self, tensor: Tensor, splits: Any, name: str | None, rows: list[int] | None) -> None:
        self.handle = ops.alltoall(
            ADAPTER, tensor, splits, name, self.process_set, wait=False, rows=rows
        )

    def receive(self) -> Tensor:
        return handles.synchronize(self.handle)[0]


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, transfer: _Transfer, splits: Any, name: str | None
    ) -> Tensor:
        ctx.transfer, ctx.rows = transfer, tensor.shape[:1]
        transfer.send(tensor, splits, name, transfer.rows)
        return tensor.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple:
        return padded(ctx.transfer.receive(), ctx.rows[0]), None, None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.receive()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple:
        ctx.transfer.send(incoming, ctx.transfer.rows, None, None)
        return incoming.new_empty(0), None


class PendingAlltoall:
    """An alltoall in flight, as `start_alltoall` returns it."""

    def __init__(self, token: Tensor, transfer: _Transfer) -> None:
        self._token, self._transfer = token, transfer
        self._result: Tensor | None = None

    def wait(self) -> Tensor:
        """Wait for the alltoall, and return the rows that came."""
        if self._result is None:
            # The result is kept, so its graph must not depend on the first caller's grad mode.
            needs_grad = self._token.requires_grad
            with torch.inference_mode(mode=False), torch.set_grad_enabled(needs_grad):
                self._result = _Wait.apply(self._token, self._transfer)
        return self._result

    @property
    def received_splits(self) -> list[int]:
        """The number of rows that came from each rank. Reading it waits for the alltoall."""
        self.wait()
        return list(self._transfer.rows)


def start_alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PendingAlltoall:
    """Start a differentiable `alltoall`. Leave `tensor` unchanged until the result's `wait()`."""
    ADAPTER.check(tensor)
    transfer = _Transfer(process_set)
    return PendingAlltoall(_Start.apply(tensor, transfer, splits, name), transfer)
