"""The closure that a program may pass to `step()`."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rondel import _collectives
from rondel._collectives.specs import Average, Sum
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._reducer.reducer import Reducer

Arguments = tuple[tuple, dict[str, Any]]
"""Of `step`, with the optimizer first."""


def closure_in(args: tuple, kwargs: dict[str, Any]) -> Callable | None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def with_closure(args: tuple, kwargs: dict[str, Any], closure: Callable) -> Arguments:
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure}


class Reducing:
    """Reduces after each call, and averages the loss, so that a line search decides alike."""

    def __init__(self, closure: Callable, reducer: Reducer) -> None:
        self._closure, self._reducer = closure, reducer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self._closure(*args, **kwargs)
        self._reducer.before_step()
        if not isinstance(loss, Tensor | numbers.Real):
            return loss
        own = loss if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        name = f"loss of {self._reducer.title}"
        op = Sum if self._reducer.reduction.op == Sum else Average
        shared = _collectives.allreduce(
            ADAPTER, own.detach(), name=name, op=op, process_set=self._reducer.process_set
        )
        if not isinstance(loss, Tensor):
            return shared.item()
        result = loss.clone()  # keeps the graph, for an optimizer that calls backward() itself
        result.data.copy_(shared)
        return result
