"""Weighs the gradients of a step in the middle of which a rank has joined.

Such a rank sends what it has accumulated, and the average counts it as a whole rank, though it has
run fewer passes. So the result is scaled up, until each pass of each rank has the same weight. If
all ranks have joined, the step goes on afterwards, and the scaling waits for its next reduction.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rondel import _collectives
from rondel._arrays.numpy_adapter import ADAPTER
from rondel._collectives import handles
from rondel._collectives.specs import Average
from rondel._runtime import world
from rondel._runtime.process_sets import ranks_of
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import StepListeners


class PassWeights:
    def __init__(self, config: Config, listeners: StepListeners) -> None:
        self._config, self._listeners = config, listeners
        self._ranks = len(ranks_of(config.process_set))
        self._counting = 0
        self.missing = 0
        """The passes of this step that ranks did not run, before a `join()` that has returned."""

    def start_counting(self, passes: int, *, has_joined: bool) -> None:
        """Start gathering the passes of all ranks that have sent gradients."""
        self._counting = _collectives.allgather(
            ADAPTER,
            np.array([[passes, has_joined]], np.int64),
            name=f"passes of {self._config.title}",
            process_set=self._config.process_set,
            wait=False,
            despite_join=True,
            claims=False,
        )

    def after_join(self, parameters: Sequence[Tensor]) -> None:
        """Make the gradients an average over all ranks, and note the passes that it lacks."""
        passes = self._counted()
        if (factor := self._listeners.factor_after_join()) is None and self._weighs_passes():
            factor = len(passes) / self._ranks
            self.missing += int(self._ranks * passes.max() - passes.sum())
        _scale(parameters, factor)

    def after_reducing(self, parameters: Sequence[Tensor], own_passes: int) -> None:
        """Scale the reduced gradients. `weighted_loss` knows the samples, so it is asked first."""
        self.start_counting(own_passes, has_joined=False)
        passes, missing, self.missing = self._counted(), self.missing, 0
        if (factor := self._listeners.factor_after_join()) is None and self._weighs_passes():
            run = passes.mean() - missing / self._ranks
            factor = float(passes.max() / run) if run > 0 else None
        _scale(parameters, factor)

    def _weighs_passes(self) -> bool:
        return self._config.op == Average and not world.follows_horovod()

    def _counted(self) -> np.ndarray:
        """Return each sender's passes. A rank that has skipped some counts as zeros in them."""
        passes, have_joined = handles.synchronize(self._counting).T
        return np.where(have_joined, passes, passes.max())


def _scale(parameters: Sequence[Tensor], factor: Tensor | float | None) -> None:
    if factor is None or (isinstance(factor, float) and factor == 1):
        return
    for gradient in (p.grad for p in parameters if p.grad is not None):
        gradient.detach().mul_(factor.to(gradient.device) if torch.is_tensor(factor) else factor)
