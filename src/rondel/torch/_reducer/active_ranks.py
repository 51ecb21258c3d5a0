"""Keeps a step of several reductions right while some ranks have joined.

Reducing again does no harm if every rank holds the earlier result. A rank that has joined sends
zeros instead of that result, so the active ranks first scale theirs up to make good the loss.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from rondel._collectives.specs import Sum
from rondel._errors import MismatchError
from rondel._runtime.process_sets import ranks_of
from rondel.torch._reducer.sum_rescale import SumRescaler
from rondel.torch._strategy.config import Config


class ActiveRanks:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._ranks = self._active = len(ranks_of(config.process_set))
        self._expected: int | None = None
        """The number of ranks that hold the result to which the running pass adds."""
        self._rescaler: SumRescaler | None = None

    def note_further_pass(self) -> None:
        """Record that a pass adds to gradients which have been reduced."""
        self._expected = self._active

    def before_reducing(self) -> None:
        if self._rescaler is not None:
            self._rescaler.divide_all()

    def after_reducing(self, parameters: Iterable[Tensor], *, some_have_joined: bool) -> None:
        title = self._config.title
        self._rescaler, self._active = None, self._ranks
        if some_have_joined:
            self._active = int(self._config.allreduce_(np.array(1), f"ranks of {title}", Sum))
            self._rescaler = SumRescaler(parameters, self._active / self._ranks)
            self._rescaler.note_summed()
        expected, self._expected = self._expected, None
        if expected not in (None, self._active):
            raise MismatchError(
                f"a rank called join() between two reductions of one step of {title}, so its "
                "share of the first is missing. Set backward_passes_per_step, or wrap all passes "
                "of a step but the last in optimizer.no_sync()."
            )

    def reset(self, *, after_join: bool = False) -> None:
        self._expected = self._rescaler = None
        if after_join:
            self._active = self._ranks
