"""Lets `op=Sum` reduce a gradient more than once, as averaging can.

A gradient that holds the sum S and then gains b on each of n ranks would reduce to n S + sum(b).
So before anything is added to it, each rank keeps only its share, S / n.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rondel.torch import _internals
from rondel.torch._reducer.hooks import remove_all


class Sums:
    def __init__(self, parameters: Sequence[Tensor], ranks: float) -> None:
        self._parameters = parameters
        self._ranks = ranks
        self._summed: dict[int, _internals.Stamp] = {}
        # Unlike a tensor's hooks, these do not run for torch.autograd.grad.
        self._nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in parameters]
        before = partial(_before_accumulating, weakref.ref(self))
        handles = [node.register_prehook(partial(before, i)) for i, node in enumerate(self._nodes)]
        weakref.finalize(self, remove_all, handles)

    def mark(self, dense_only: bool = False) -> None:
        """The gradients hold sums now."""
        self._summed = {
            index: _internals.Stamp(p.grad)
            for index, p in enumerate(self._parameters)
            if p.grad is not None and not (dense_only and p.grad.is_sparse)
        }

    def forget_rewritten(self) -> None:
        """Gradients that were written with no backward pass are each rank's own."""
        for index, stamp in list(self._summed.items()):
            if stamp.is_gone() or stamp.is_changed():
                del self._summed[index]

    def share(self, index: int) -> None:
        stamp = self._summed.pop(index, None)
        gradient = self._parameters[index].grad
        if stamp is not None and gradient is not None and stamp.tensor() is gradient:
            gradient.detach().div_(self._ranks)

    def share_all(self) -> None:
        for index in list(self._summed):
            self.share(index)


@_internals.not_traced
def _before_accumulating(sums: "weakref.ref[Sums]", index: int, _: Any) -> None:
    if (alive := sums()) is not None:
        alive.share(index)
