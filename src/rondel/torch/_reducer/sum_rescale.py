"""Lets `op=Sum` reduce a gradient more than once, as averaging can.

A gradient that holds the sum S and then gains b on each of n ranks would reduce to n S + sum(b).
So before anything is added to that gradient, each rank divides it by n.
"""

import weakref
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from rondel.torch import _internals
from rondel.torch._reducer.hooks import remove_all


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
