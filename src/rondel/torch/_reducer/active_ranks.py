"""Keeps a step of several reductions right while some ranks have joined.

Reducing again does no harm if every rank holds the earlier result. A rank that has joined sends
zeros in its place, so those that remain must first make up for it.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

import rondel
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch._reducer.sum_rescale import Sums


class Attendance:
    def __init__(self, title: str, process_set: ProcessSet) -> None:
        self._title, self._process_set = title, process_set
        self._ranks = len(ranks_of(process_set))
        self._present = self._ranks
        self._counted_on: int | None = None
        self._shares: Sums | None = None

    def note_further_pass(self) -> None:
        """It adds to gradients that have been reduced."""
        self._counted_on = self._present

    def before_reducing(self) -> None:
        if self._shares is not None:
            self._shares.share_all()

    def after_reducing(self, some_have_joined: bool, parameters: Iterable[Tensor]) -> None:
        self._shares = None
        self._present = self._ranks
        if some_have_joined:
            name, members = f"ranks of {self._title}", self._process_set
            count = rondel.allreduce(np.array(1), name=name, op=rondel.Sum, process_set=members)
            self._present = int(count)
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            self._shares = Sums(trainable, self._present / self._ranks)
            self._shares.mark()
        counted_on, self._counted_on = self._counted_on, None
        if counted_on not in (None, self._present):
            raise rondel.MismatchError(
                f"a rank called join() between two reductions of one step of {self._title}, so its "
                "share of the first is missing. Set backward_passes_per_step, or wrap all passes "
                "of a step but the last in optimizer.no_sync()."
            )

    def start_over(self, all_are_back: bool = False) -> None:
        self._counted_on = self._shares = None
        if all_are_back:
            self._present = self._ranks
