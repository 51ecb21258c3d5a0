"""The arguments of `optimizer.step`, which a step pre-hook may replace."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel._collectives.specs import Average, Sum
from rondel.torch._strategy.config import Config


class StepCall(NamedTuple):
    """The pair that torch gives to a step pre-hook, and takes back. `args[0]` is `self`."""

    args: tuple
    kwargs: dict[str, Any]

    @property
    def closure(self) -> Callable | None:
        closure = self.args[1] if len(self.args) > 1 else self.kwargs.get("closure")
        return closure if callable(closure) else None

    def with_closure(self, closure: Callable) -> "StepCall":
        if len(self.args) > 1:
            return StepCall((self.args[0], closure, *self.args[2:]), self.kwargs)
        return StepCall(self.args, {**self.kwargs, "closure": closure})

    def with_closure_evaluated(self) -> "StepCall":
        """Run the closure now, and leave `step` a closure that only returns its loss."""
        if (closure := self.closure) is None:
            return self
        with torch.enable_grad():
            loss = closure()
        return self.with_closure(lambda: loss)

    def with_optimizer(self, optimizer: Optimizer) -> "StepCall":
        """Make `step` run on another optimizer of the same class."""
        return StepCall((optimizer, *self.args[1:]), self.kwargs)


class ReducingClosure:
    """A closure that reduces the gradients and the loss after each evaluation.

    A line search, such as that of LBFGS, then makes the same decisions on every rank.
    """

    def __init__(self, closure: Callable, reduce: Callable[[], None], config: Config) -> None:
        self._closure, self._reduce, self._config = closure, reduce, config

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self._closure(*args, **kwargs)
        self._reduce()
        if not isinstance(loss, Tensor | numbers.Real):
            return loss
        local = loss if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        op = Sum if self._config.op == Sum else Average
        reduced = self._config.allreduce_(
            local.detach().clone(), f"loss of {self._config.title}", op
        )
        if not isinstance(loss, Tensor):
            return reduced.item()
        result = loss.clone()  # The clone keeps the graph, for an optimizer that calls backward().
        result.data.copy_(reduced)
        return result
