"""Averages the gradients of the parameters that stay whole at stage 3.

FSDP takes no scalars, for example, and an optimizer may train tensors outside the model. Averaging
twice does no harm, so a rank can serve the others with whatever it holds at the time.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rondel._collectives import grouped, handles
from rondel._collectives.labels import Label
from rondel._collectives.specs import Average
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._fsdp.forwarders import successor_of
from rondel.torch._fsdp.turns import Turns
from rondel.torch._reducer.sharded_grad import ShardedGrad
from rondel.torch._strategy.config import Config

_all: "weakref.WeakSet[Replicated]" = weakref.WeakSet()


def without_averaged(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the parameters whose gradients nothing at stage 3 averages."""
    followed = {id(p) for one in _all for p in one.parameters}
    return [p for p in parameters if id(p) not in followed and not is_dtensor(successor_of(p))]


class Replicated:
    def __init__(self, config: Config, turns: Turns) -> None:
        self.parameters: list[Tensor] = []
        self._config, self._turns, self._number = config, turns, turns.enrol(self)
        self._hooks: dict[int, RemovableHandle] = {}
        self._has_news = False
        _all.add(self)

    def follow(self, parameters: Sequence[Tensor]) -> None:
        """Take the parameters that are whole. One that is new may have a gradient already."""
        self.parameters = self._config.ordered(p for p in parameters if not is_dtensor(p))
        for key in self._hooks.keys() - set(map(id, self.parameters)):
            self._hooks.pop(key).remove()
        for parameter in self.parameters:
            if parameter.requires_grad and id(parameter) not in self._hooks:
                hook = _calling(weakref.WeakMethod(self._note_gradient))
                self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)
                self._has_news |= parameter.grad is not None

    def _note_gradient(self) -> None:
        self._has_news = True
        self._turns.note_backward()

    def has_gradients(self) -> list[bool]:
        return [parameter.grad is not None for parameter in self.parameters]

    def end_pass(self) -> None:
        if self._has_news and self.parameters:
            self.reduce_now(self._turns.wait_to_reduce(self._number))

    def reduce_now(self, used: Sequence[bool]) -> None:
        self._has_news = False
        average(itertools.compress(self.parameters, used), self._config)


@torch.no_grad()
def average(parameters: Iterable[Tensor], config: Config) -> None:
    """Average the gradients of these parameters. A rank that has none counts with zeros."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for parameter in parameters:
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        own = own.full_tensor() if isinstance(own, ShardedGrad) else own  # Stage 2 has left it.
        # Autograd may have given one tensor to two parameters, so each gets a copy.
        parameter.grad = gradient = torch.empty_like(parameter).copy_(own.to_dense())
        by_device.setdefault(parameter.device, []).append(gradient)
    name = Label(f"whole gradients of {config.title}", role="gradients", optimizer=config.number)
    options: Any = {"op": Average, "process_set": config.process_set, "in_place": True}
    for gradients in by_device.values():
        handles.synchronize(grouped.start_allreduce(gradients, name=name, **options))


def _calling(method: weakref.WeakMethod) -> Callable[[Tensor], None]:
    def hook(_: Tensor) -> None:
        if (function := method()) is not None:
            function()

    return hook
