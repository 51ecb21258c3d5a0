"""DiLoCo (Douillard et al. 2023): after every `period` steps, the ranks' mean change of the weights
is the negative gradient of an outer optimizer, which steps from the weights that they started with.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.torch._comm.tensors import parameters_of
from rondel.torch._state.extra_state import OPTIONS
from rondel.torch._state.stateful import ExtraState
from rondel.torch._strategy.config import Config
from rondel.torch.averaging._base import WeightAveraging

Outer = Callable[[list[Tensor]], Optimizer]


def nesterov(weights: list[Tensor]) -> Optimizer:
    """Make the outer optimizer that the paper chose."""
    return torch.optim.SGD(weights, lr=0.7, momentum=0.9, nesterov=True)


class DiLoCo(WeightAveraging):
    def __init__(self, config: Config, *, period: int, outer: Outer) -> None:
        super().__init__(config)
        self._period = period
        self._anchors = {parameter: _float32_copy(parameter) for parameter in self._exchanged()}
        """The outer optimizer's weights, which are those from the start of the period."""
        self._started: set[Tensor] = set()
        """The parameters whose anchors are those of this period."""
        self.outer = self.outer_optimizer = outer(list(self._anchors.values()))
        if not isinstance(self.outer, Optimizer):
            raise TypeError(f"outer must return an optimizer, not {type(self.outer).__name__}")
        if set(parameters_of(self.outer)) != set(self._anchors.values()):
            raise ValueError(
                "outer must make its optimizer from all of the tensors that it is given, and no "
                "others, as lambda weights: torch.optim.SGD(weights, lr=0.7) does"
            )
        self.summary = f"{type(self.outer).__name__} takes an outer step every {period} steps"

    def save(self) -> ExtraState:
        state = super().save()
        shared = {
            parameter: {"outer": self.outer.state.get(anchor, {})}
            | ({"anchor": anchor} if parameter in self._started else {})
            for parameter, anchor in self._anchors.items()
        }
        groups = self.outer.param_groups
        options = [{key: v for key, v in group.items() if key != "params"} for group in groups]
        metadata = {"outer": type(self.outer).__name__, OPTIONS: copy.deepcopy(options)}
        return ExtraState(
            state.metadata | metadata, {p: copy.deepcopy(v) for p, v in shared.items()}, {}
        )

    def load(self, state: ExtraState | None) -> None:
        super().load(state)
        self._started.clear()
        self.outer.state.clear()
        if state is None:
            return
        kind = type(self.outer).__name__
        is_alike = state.metadata.get("outer", kind) == kind
        for parameter, saved in state.shared.items():
            anchor = self._anchor_of(parameter)
            if "anchor" in saved:
                anchor.copy_(saved["anchor"])
                self._started.add(parameter)
            self.outer.state[anchor] = {
                key: value.to(anchor.device) if torch.is_tensor(value) and value.dim() else value
                for key, value in copy.deepcopy(saved["outer"] if is_alike else {}).items()
            }
        options = state.metadata.get(OPTIONS, ()) if is_alike else ()
        for group, saved in zip(self.outer.param_groups, options, strict=False):
            group.update(copy.deepcopy(saved))

    def _before_update(self) -> None:
        """Copy the anchors only now, since the program may change its weights between periods."""
        for parameter in self._exchanged():
            if parameter not in self._started:
                self._anchor_of(parameter).copy_(parameter)
                self._started.add(parameter)

    def _after_update(self) -> None:
        if self.steps % self._period:
            return
        ordered = self.config.ordered(self._anchors)
        anchors = {p: self._anchors[p] for p in ordered if p in self._started}
        changes = {p: anchor - p.to(anchor.device) for p, anchor in anchors.items()}
        self._allreduce(changes, casts=True)
        for parameter, anchor in anchors.items():
            anchor.grad = changes[parameter]
        self.outer.step()
        self.outer.zero_grad()
        for parameter, anchor in anchors.items():
            parameter.copy_(anchor)
        self._started.clear()
        self._note_equal()

    def _anchor_of(self, parameter: Tensor) -> Tensor:
        if parameter not in self._anchors:
            self._anchors[parameter] = _float32_copy(parameter)
            self.outer.add_param_group({"params": [self._anchors[parameter]]})
        return self._anchors[parameter]


def _float32_copy(parameter: Tensor) -> Tensor:
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
