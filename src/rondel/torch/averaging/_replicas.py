"""What all ways of averaging share: the replicas differ on purpose, and can be brought together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import rondel
from rondel._collectives import grouped
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch._state.extra_state import Extras
from rondel.torch._strategy.local_steps import OwnSteps
from rondel.torch.functions import sync_buffers


class Replicas(OwnSteps):
    kind = "averaging"
    refuses_join = (
        "averages its weights: the zeros of a rank that has joined would count as weights"
    )

    def __init__(
        self, optimizer: Optimizer, names: Mapping[int, str], process_set: ProcessSet
    ) -> None:
        super().__init__(optimizer, names, process_set)
        self.model: nn.Module | None = None
        self.ranks = len(ranks_of(process_set))
        self._is_apart = False
        self._meetings = 0
        self._trained: dict[Tensor, None] = {}
        """Since the replicas were last together, though some may have been frozen since."""
        self._is_stepping = False

    def before_step(self) -> None:
        if (
            self._is_stepping
        ):  # a step that calls its base's comes twice, and so may one that raised
            return
        if self.ranks > 1 and not self._is_apart:
            self.check_for_drift(count=self._meetings)
            self._meetings += 1
        self._trained.update(dict.fromkeys(p for p in self.parameters() if p.requires_grad))
        with torch.no_grad():
            self._before_step()
        self._is_stepping = self._is_apart = True

    def after_step(self) -> None:
        if self._is_stepping:
            self._is_stepping = False
            self.steps += 1
            with torch.no_grad():
                self._after_step()

    def bring_together(self) -> None:
        if self._is_apart:
            self._average_weights()
        if self.model is not None and self.ranks > 1:
            sync_buffers(self.model, self.process_set)

    def save(self) -> Extras:
        return Extras({"steps": self.steps, "is_apart": self._is_apart}, {}, {})

    def load(self, extras: Extras | None) -> None:
        facts: Any = extras.facts if extras else {"steps": 0, "is_apart": self._is_apart}
        self.steps, self._is_apart, self._is_stepping = facts["steps"], facts["is_apart"], False

    def moved(self) -> list[Tensor]:
        """The parameters in which the replicas may differ."""
        own = self.parameters()
        return self.in_order(p for p in own if p.requires_grad or p in self._trained)

    def _before_step(self) -> None:
        pass

    def _after_step(self) -> None:
        pass

    def _average_weights(self) -> None:
        self._average([parameter.detach() for parameter in self.moved()])
        torch.autograd.graph.increment_version(self.moved())
        self._note_together()

    def _note_together(self) -> None:
        self._is_apart, self._trained = False, {}

    def _average(self, tensors: Sequence[Tensor], wire: str = "") -> None:
        for handle in self._start_averaging(tensors, wire):
            rondel.synchronize(handle)

    def _start_averaging(self, tensors: Iterable[Tensor], wire: str = "") -> list[int]:
        handles = []
        for on_gpu in (False, True) if self.ranks > 1 else ():
            if some := [tensor for tensor in tensors if tensor.is_cuda == on_gpu]:
                name = f"weights of {self.title}{' on a GPU' * on_gpu} after {self.steps} steps"
                handles.append(
                    grouped.start_allreduce(
                        some, name=name, process_set=self.process_set, in_place=True, wire=wire
                    )
                )
        return handles
