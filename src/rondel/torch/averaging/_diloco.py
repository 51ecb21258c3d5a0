"""DiLoCo (Douillard et al. 2023): after every `period` steps, the ranks' mean change of the weights
is the negative gradient of an outer optimizer, which steps from the weights that they started with.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.torch._comm.tensors import parameters_of
from rondel.torch._state.extra_state import OPTIONS, Extras
from rondel.torch.averaging._replicas import Replicas

Outer = Callable[[list[Tensor]], Optimizer]


def nesterov(weights: list[Tensor]) -> Optimizer:
    """The paper's choice."""
    return torch.optim.SGD(weights, lr=0.7, momentum=0.9, nesterov=True)


class DiLoCo(Replicas):
    def __init__(self, *arguments: Any, period: int, outer: Outer, wire: str) -> None:
        super().__init__(*arguments)
        self._period, self._wire = period, wire
        self._anchors = {parameter: _wide(parameter) for parameter in self.moved()}
        """The outer optimizer's weights."""
        self._started: set[Tensor] = set()
        """The parameters whose anchors are those of this period."""
        self.outer = outer(list(self._anchors.values()))
        if not isinstance(self.outer, Optimizer):
            raise TypeError(f"outer must return an optimizer, not {type(self.outer).__name__}")
        if set(parameters_of(self.outer)) != set(self._anchors.values()):
            raise ValueError(
                "outer must make its optimizer from all of the tensors that it is given, and no "
                "others, as lambda weights: torch.optim.SGD(weights, lr=0.7) does"
            )

    def describe(self) -> str:
        return f"{type(self.outer).__name__} takes an outer step every {self._period} steps"

    def save(self) -> Extras:
        extras = super().save()
        shared = {
            parameter: {"outer": self.outer.state.get(anchor, {})}
            | ({"anchor": anchor} if parameter in self._started else {})
            for parameter, anchor in self._anchors.items()
        }
        groups = self.outer.param_groups
        options = [{key: v for key, v in group.items() if key != "params"} for group in groups]
        facts = {"outer": type(self.outer).__name__, OPTIONS: copy.deepcopy(options)}
        return Extras(extras.facts | facts, {p: copy.deepcopy(v) for p, v in shared.items()}, {})

    def load(self, extras: Extras | None) -> None:
        super().load(extras)
        self._started.clear()
        self.outer.state.clear()
        if extras is None:
            return
        kind = type(self.outer).__name__
        is_alike = extras.facts.get("outer", kind) == kind
        for parameter, saved in extras.shared.items():
            anchor = self._anchor_of(parameter)
            if "anchor" in saved:
                anchor.copy_(saved["anchor"])
                self._started.add(parameter)
            self.outer.state[anchor] = {
                key: value.to(anchor.device) if torch.is_tensor(value) and value.dim() else value
                for key, value in copy.deepcopy(saved["outer"] if is_alike else {}).items()
            }
        options = extras.facts.get(OPTIONS, ()) if is_alike else ()
        for group, saved in zip(self.outer.param_groups, options, strict=False):
            group.update(copy.deepcopy(saved))

    def _before_step(self) -> None:
        """Only now, since the program may load or change its weights between periods."""
        for parameter in self.moved():
            if parameter not in self._started:
                self._anchor_of(parameter).copy_(parameter)
                self._started.add(parameter)

    def _after_step(self) -> None:
        if self.steps % self._period:
            return
        pairs = [(p, self._anchors[p]) for p in self.in_order(self._anchors) if p in self._started]
        changes = [anchor - parameter.to(anchor.device) for parameter, anchor in pairs]
        self._average(changes, self._wire)
        for (_, anchor), change in zip(pairs, changes, strict=True):
            anchor.grad = change
        self.outer.step()
        self.outer.zero_grad()
        for parameter, anchor in pairs:
            parameter.copy_(anchor)
        self._started.clear()
        self._note_together()

    def _anchor_of(self, parameter: Tensor) -> Tensor:
        if parameter not in self._anchors:
            self._anchors[parameter] = _wide(parameter)
            self.outer.add_param_group({"params": [self._anchors[parameter]]})
        return self._anchors[parameter]


def _wide(parameter: Tensor) -> Tensor:
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
