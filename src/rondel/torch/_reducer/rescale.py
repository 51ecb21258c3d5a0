"""Lets a gradient be reduced more than once in a step, where a plain average would not do.

With `op=Sum`, a gradient that holds the sum S and then gains b on each of n ranks would reduce to
n S + sum(b). So before anything is added to that gradient, each rank divides it by n. Likewise, a
rank that has joined lacks the earlier result. In a sum, and in an average under Horovod's
conventions, the other ranks make up for that by scaling theirs up.
"""

import weakref
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rondel._collectives.specs import Sum
from rondel._errors import MismatchError
from rondel._runtime import world
from rondel._runtime.process_sets import ranks_of
from rondel.torch import _internals
from rondel.torch._reducer.hooks import remove_all
from rondel.torch._reducer.sharded_grad import ShardedGrad
from rondel.torch._strategy.config import Config


class SumRescaler:
    def __init__(self, parameters: Iterable[Tensor], divisor: float) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._divisor = divisor
        self._summed: dict[int, _internals.VersionedRef] = {}
        # Unlike the hooks of a tensor, those of its node do not run for torch.autograd.grad.
        self._nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in self._parameters]
        before = partial(_before_accumulating, weakref.ref(self))
        handles = [node.register_prehook(partial(before, i)) for i, node in enumerate(self._nodes)]
        weakref.finalize(self, remove_all, handles)

    def note_summed(self, *, dense_only: bool = False) -> None:
        """Record that the gradients hold sums over all ranks."""
        self._summed = {
            index: _internals.VersionedRef(p.grad)
            for index, p in enumerate(self._parameters)
            if p.grad is not None and not (dense_only and p.grad.is_sparse)
            if not isinstance(p.grad, ShardedGrad)  # Its rows never travel again.
        }

    def forget_rewritten(self) -> None:
        """Treat gradients that were written without a backward pass as each rank's own."""
        for index, reference in list(self._summed.items()):
            if reference.is_gone() or reference.is_changed():
                del self._summed[index]

    def divide(self, index: int) -> None:
        reference = self._summed.pop(index, None)
        gradient = self._parameters[index].grad
        if reference is not None and gradient is not None and reference.tensor() is gradient:
            gradient.detach().div_(self._divisor)

    def divide_all(self) -> None:
        for index in list(self._summed):
            self.divide(index)


@_internals.not_traced
def _before_accumulating(reference: weakref.ref[SumRescaler], index: int, _: object) -> None:
    if (rescaler := reference()) is not None:
        rescaler.divide(index)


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
        if some_have_joined and (self._config.op == Sum or world.follows_horovod()):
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
