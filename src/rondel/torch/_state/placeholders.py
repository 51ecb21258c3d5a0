"""Horovod's `broadcast_optimizer_state` takes a dummy step, which leaves gradients of zeros.

A script may rely on finding those. Training must not: they would make a sparse gradient dense, and
let weight decay move a parameter that no rank has used. So the first pass takes them away again.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MARK = "_rondel_placeholder"


def give(parameters: Iterable[Tensor]) -> None:
    for parameter in (p for p in parameters if p.requires_grad and p.grad is None):
        parameter.grad = zeros = torch.zeros_like(parameter)
        setattr(zeros, _MARK, True)


def take_away(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and hasattr(gradient, _MARK):
            delattr(gradient, _MARK)
            parameter.grad = gradient if gradient.any() else None
