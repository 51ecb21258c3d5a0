"""The base of all weight averaging: the replicas differ on purpose, and can be made equal again."""

import torch
from torch import Tensor

from rondel.torch._state.stateful import ExtraState, Stateful
from rondel.torch._strategy.config import Config
from rondel.torch.averaging._local_steps import LocalSteps
from rondel.torch.functions import sync_buffers


class WeightAveraging(LocalSteps, Stateful):
    """A subclass exchanges weights in `_before_update` or `_after_update`."""

    kind = "averaging"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._replicas_differ = self._is_stepping = False
        self._periods = 0
        """The number of steps that have begun with equal replicas."""
        self._trained: set[Tensor] = set()
        """The parameters trained since the replicas were equal. Some may be frozen by now."""

    @property
    def _replicas_differ(self) -> bool:
        return self._replica.may_differ

    @_replicas_differ.setter
    def _replicas_differ(self, differ: bool) -> None:
        self._replica.may_differ = differ

    def after_step(self) -> None:
        if self._is_stepping:
            self._is_stepping = False
            self.steps += 1
            with torch.no_grad():
                self._after_update()

    def average_weights(self) -> None:
        if self._replicas_differ:
            self._make_replicas_equal()
        if (model := self.model.module) is not None and self.ranks > 1:
            sync_buffers(model, self.config.process_set)

    def save(self) -> ExtraState:
        return ExtraState({"steps": self.steps, "is_apart": self._replicas_differ}, {}, {})

    def load(self, state: ExtraState | None) -> None:
        self.steps, self._is_stepping = state.metadata["steps"] if state else 0, False
        self._replicas_differ = state.metadata["is_apart"] if state else self._replicas_differ

    def local_weights(self) -> list[Tensor]:
        return self._exchanged() if self._replicas_differ else []

    def _before_update(self) -> None:
        pass

    def _after_update(self) -> None:
        pass

    def _begin_step(self) -> None:
        if self._is_stepping:  # The hook runs again for `super().step()`, or after an exception.
            return
        if self.ranks > 1 and not self._replicas_differ:
            self.reconcile_model()
            self.check_for_drift(count=self._periods)
            self._periods += 1
        self._trained.update(p for p in self.config.parameters() if p.requires_grad)
        with torch.no_grad():
            self._before_update()
        self._is_stepping = self._replicas_differ = True

    def _exchanged(self) -> list[Tensor]:
        """Return the parameters in which the replicas may differ."""
        parameters = self.config.parameters()
        return self.config.ordered(p for p in parameters if p.requires_grad or p in self._trained)

    def _make_replicas_equal(self) -> None:
        parameters = self._exchanged()
        self._allreduce({parameter: parameter.detach() for parameter in parameters})
        torch.autograd.graph.increment_version(parameters)
        self._note_equal()

    def _note_equal(self) -> None:
        self._replicas_differ, self._trained = False, set()
