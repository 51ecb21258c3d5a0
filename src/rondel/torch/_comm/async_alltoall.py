"""An alltoall that runs beside other work, in the forward pass and again in the backward pass.

It is two nodes of the graph. Autograd runs later nodes first, so whatever was computed between the
start and the wait is differentiated while the gradient travels back.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rondel import _collectives
from rondel._collectives import handles
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel.torch._comm.tensors import ADAPTER


class _Route:
    """What the two nodes share."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.rows: list[int] = []
        self.handle = 0

    def send(self, tensor: Tensor, splits: Any, name: str | None, rows: list[int] | None) -> None:
        self.handle = _collectives.alltoall(
            ADAPTER, tensor, splits, name, self.process_set, False, rows
        )

    def receive(self) -> Tensor:
        return handles.synchronize(self.handle)[0]


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, route: _Route, splits: Any, name: str | None) -> Tensor:
        ctx.route, ctx.rows = route, tensor.shape[:1]
        route.send(tensor, splits, name, route.rows)
        return tensor.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple:
        back = ctx.route.receive()
        if unsent := ctx.rows[0] - len(back):
            back = torch.cat([back, back.new_zeros(unsent, *back.shape[1:])])
        return back, None, None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return route.receive()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple:
        ctx.route.send(incoming, ctx.route.rows, None, None)
        return incoming.new_empty(0), None


class PendingAlltoall:
    def __init__(self, token: Tensor, route: _Route) -> None:
        self._token, self._route = token, route
        self._result: Tensor | None = None

    def wait(self) -> Tensor:
        """The rows that came."""
        if self._result is None:
            # It is kept, so its place in the graph must not depend on where it is first asked for.
            with torch.inference_mode(False), torch.set_grad_enabled(self._token.requires_grad):
                self._result = _Wait.apply(self._token, self._route)
        return self._result

    @property
    def received_splits(self) -> list[int]:
        """How many came from each rank. It waits for them."""
        self.wait()
        return list(self._route.rows)


def start_alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PendingAlltoall:
    """Starts a differentiable `alltoall`. Leave `tensor` unchanged until the result's `wait()`."""
    ADAPTER.check(tensor)
    route = _Route(process_set)
    return PendingAlltoall(_Start.apply(tensor, route, splits, name), route)
