"""Weighs every sample of a step the same, however they fall among ranks and micro-batches.

The gradients always hold the mean over the samples so far. So a pass that adds n samples to N
first shrinks them by N / (N + n). All counts stay tensors, so that a GPU's host never waits.
"""

import numbers
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel._process_sets import ProcessSet, global_process_set, own_place, ranks_of
from rondel.torch import _autograd

_tallies: "weakref.WeakSet[Tally]" = weakref.WeakSet()


class Tally:
    """How many samples an optimizer's gradients are the mean of."""

    def __init__(self, optimizer: Optimizer, sums: bool) -> None:
        self.sums = sums
        """Its reduction does not divide by the number of ranks."""
        self.model: Sequence[Tensor] = ()
        self.samples: Tensor | None = None
        self.backward_pass: _autograd.BackwardPass | None = None
        self.is_accumulating = False
        self._optimizer = weakref.ref(optimizer)
        _tallies.add(self)

    def reset(self, *_: object) -> None:
        self.samples = None

    def close(self) -> None:
        _tallies.discard(self)

    def parameters(self) -> list[Tensor]:
        optimizer = self._optimizer()
        own = [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []
        return [*own, *self.model] if own else []


def weighted_loss(
    loss_sum: Tensor, count: float | Tensor, process_set: ProcessSet = global_process_set
) -> Tensor:
    """The loss to back-propagate when ranks hold unequal numbers of samples or tokens.

    `loss_sum` is the sum of the losses of this rank's `count` samples. Every rank calls it for
    each micro-batch, and back-propagates it. The gradients are then those of the mean loss over all
    samples of the step. The ranks' results average to the mean loss of this micro-batch.
    """
    if not isinstance(loss_sum, Tensor) or loss_sum.numel() != 1:
        shown = (
            f"of shape {list(loss_sum.shape)}" if isinstance(loss_sum, Tensor) else repr(loss_sum)
        )
        raise ValueError(
            f'loss_sum must be a tensor with one value, as from reduction="sum", not {shown}'
        )
    is_number = isinstance(count, numbers.Real) and 0 <= float(count) < float("inf")
    if not is_number and not (isinstance(count, Tensor) and count.numel() == 1):
        raise ValueError(f"count must be one number, of 0 or more, but is {count!r}")

    trains = loss_sum.requires_grad and torch.is_grad_enabled()
    tallies = _reached_by(loss_sum) if trains else []
    for tally in tallies:
        if tally.samples is not None and all(p.grad is None for p in tally.parameters()):
            tally.reset()  # by the model's zero_grad()
    ranks, place = len(ranks_of(process_set)), own_place(process_set)
    table = torch.zeros(ranks, 2, dtype=torch.float64, device=loss_sum.device)
    table[place, 0].add_(count.detach().reshape(()) if isinstance(count, Tensor) else count)
    for tally in tallies:
        if tally.samples is not None:
            table[place, 1].clamp_(min=tally.samples.to(table.device))
    rondel.allreduce_(table, name="counts of weighted_loss", op=rondel.Sum, process_set=process_set)

    new = table[:, 0].sum()
    share = 1 if tallies and all(tally.sums for tally in tallies) else ranks
    # In float16, the factor for a large batch would be subnormal.
    dtype = torch.promote_types(loss_sum.dtype, torch.float32)
    loss = loss_sum.to(dtype) * _ratio(share, new).to(dtype)
    return _Accumulate.apply(loss, tallies, new, table[:, 1].max() + new) if tallies else loss


def _ratio(part: Tensor | int, whole: Tensor) -> Tensor:
    return torch.where(whole > 0, part / whole, 0)


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, tallies: list[Tally], new: Tensor, total: Tensor) -> Tensor:
        ctx.tallies, ctx.new, ctx.total = tallies, new, total
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None, None]:
        scaled: set[int] = set()
        if not _autograd.accumulates():
            return incoming, None, None, None
        for tally in ctx.tallies:
            if tally.backward_pass is not None and tally.backward_pass.running():
                if tally.is_accumulating:
                    raise RuntimeError(
                        "a pass that accumulates can hold only one weighted_loss, since the "
                        "earlier gradients have only one count. Pass it the sum of the losses."
                    )
                continue
            tally.backward_pass = _autograd.BackwardPass(lambda: None)
            tally.is_accumulating = tally.samples is not None
            if tally.samples is not None:
                _scale(tally.parameters(), _ratio(tally.samples, ctx.total), scaled)
            tally.samples = ctx.total
        return incoming * _ratio(ctx.new, ctx.total).to(incoming.dtype), None, None, None


@torch.no_grad()
def _scale(parameters: Sequence[Tensor], factor: Tensor, done: set[int]) -> None:
    factors = {factor.device: factor}
    for parameter in parameters:
        if parameter.grad is not None and id(parameter) not in done:
            done.add(id(parameter))
            if parameter.device not in factors:
                factors[parameter.device] = factor.to(parameter.device)
            parameter.grad.mul_(factors[parameter.device])


def _reached_by(loss: Tensor) -> list[Tally]:
    """With only one optimizer, there is no need to look."""
    tallies = [tally for tally in _tallies if tally.parameters()]
    if len(tallies) < 2:
        return tallies
    leaves, seen = set(), set()
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            nodes += (following for following, _ in node.next_functions)
    return [tally for tally in tallies if not leaves.isdisjoint(map(id, tally.parameters()))]
