"""Weighs every sample of a step the same, however they fall among ranks and micro-batches.

The gradients always hold the mean over the samples so far. So a pass that adds n samples to N
first shrinks them by N / (N + n). All counts stay tensors, so that a GPU's host never waits.
"""

import functools
import itertools
import numbers
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import _collectives
from rondel._collectives.specs import Sum
from rondel._runtime.process_sets import ProcessSet, global_process_set, ranks_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._comm.tensors import ADAPTER, parameters_of
from rondel.torch._overlap import parameter_guard
from rondel.torch._reducer.hooks import remove_all
from rondel.torch._strategy.listeners import StepListeners

_counters: "weakref.WeakSet[SampleCounter]" = weakref.WeakSet()
_numbers = itertools.count()


class SampleCounter:
    """Counts the samples of which an optimizer's gradients are the mean."""

    def __init__(self, optimizer: Optimizer, listeners: StepListeners, *, sums: bool) -> None:
        self.sums = sums
        """True if the optimizer's reduction does not divide by the number of ranks."""
        self.model: Sequence[Tensor] = ()
        self.listeners = listeners
        self.samples: Tensor | None = None
        self.number = next(_numbers)
        self._pass: _internals.EndOfBackward | None = None
        self._earlier: Tensor | None = None
        """The samples that the running pass adds to."""
        self._may_be_zeroed = False
        self._capture: int | None = None
        """The CUDA graph in whose capture `samples` was last set or cleared."""
        self._of_graphs: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """The gradients into which replays write, by their ids."""
        self._versions: list[tuple[int, int]] = []
        self._optimizer = weakref.ref(optimizer)
        _counters.add(self)

    def begins_pass(self) -> bool:
        """Test whether this is the pass's first weighted loss. Call this inside the pass."""
        if self._pass is not None and self._pass.is_pending():
            if self._earlier is not None and (not self._may_be_zeroed or self._earlier > 0):
                raise RuntimeError(
                    "a pass that accumulates can hold only one weighted_loss, since the earlier "
                    "gradients have only one count. Pass it the sum of the losses."
                )
            return False
        for parameter in self.parameters() if self.samples is not None else ():
            parameter_guard.wait_for_gradient(parameter)
        self._follow_capture()
        # The model's zero_grad() calls no hook, so only the gradients' versions show it.
        is_changed = self.samples is not None and self._versions != self._current_versions()
        self._may_be_zeroed = is_changed and bool(self._versions)
        if self._may_be_zeroed:
            self._forget_if_zeroed()
        self._earlier = self.samples
        self._pass = _internals.EndOfBackward(self._after_reduction)
        return True

    def _forget_if_zeroed(self) -> None:
        gradients, samples = self._gradients(), self.samples
        if (
            samples is not None
            and gradients
            and gradients[0].is_cuda
            and not self.listeners.accumulate
        ):
            # Zeroed gradients get a count of 0 on the GPU, so that the host need not wait.
            used = [g.any().to(samples.device) for g in gradients]
            self.samples = samples * torch.stack(used).any()
        elif not any(g.any() for g in gradients):
            self.reset()

    def _follow_capture(self) -> None:
        """Neither a replay nor a pass beside it can know how many samples the other has added."""
        capture = streams.capture()
        if capture != self._capture:
            if capture is not None and self._gradients():
                streams.refuse_capture(
                    "a weighted_loss that adds to earlier gradients",
                    "their count would stay that of the capture. Call optimizer.zero_grad() in "
                    "the graph or just before the capture, and capture all passes of a step.",
                )
            self.samples, self._capture = None, capture
        if capture is None and self.samples is None and self._of_graphs:
            replayed = (g for g in self._gradients() if self._of_graphs.get(id(g)) is g)
            if any(gradient.any() for gradient in replayed):
                raise ValueError(
                    "weighted_loss cannot add to gradients that a CUDA graph has made, since it "
                    "does not know their count. Capture all passes of a step, or none of them, "
                    "and call optimizer.zero_grad() before a step that is not replayed."
                )

    def _after_reduction(self) -> None:
        """Queue up once more, since the reduction also runs at the end of the pass."""
        _internals.EndOfBackward(self._note_gradients)

    def _note_gradients(self) -> None:
        self._versions = self._current_versions()
        if self._capture is not None:
            self._of_graphs.update({id(gradient): gradient for gradient in self._gradients()})

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters() if parameter.grad is not None]

    def _current_versions(self) -> list[tuple[int, int]]:
        return [(id(gradient), _internals.version(gradient)) for gradient in self._gradients()]

    @_internals.not_traced
    def reset(self, *_: object) -> None:
        self.samples, self._capture = None, streams.capture()

    def close(self) -> None:
        _counters.discard(self)

    def parameters(self) -> list[Tensor]:
        own = parameters_of(self._optimizer())
        return [*own, *self.model] if own else []


@_internals.not_traced
def weighted_loss(
    loss_sum: Tensor, count: float | Tensor, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return the loss to back-propagate when ranks hold unequal numbers of samples or tokens.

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
    counters = _reached_by(loss_sum) if trains else []
    counts = torch.zeros(1, dtype=torch.float64, device=loss_sum.device)
    counts[0].add_(count.detach().reshape(()) if isinstance(count, Tensor) else count)
    _collectives.allreduce(
        ADAPTER, counts, name="weighted_loss", op=Sum, process_set=process_set, in_place=True
    )

    new, ranks = counts[0], len(ranks_of(process_set))
    share = 1 if counters and all(counter.sums for counter in counters) else ranks
    # In float16, the factor for a large batch would be subnormal.
    dtype = torch.promote_types(loss_sum.dtype, torch.float32)
    loss = loss_sum.to(dtype) * _ratio(share, new).to(dtype)
    return _Accumulate.apply(loss, counters, new) if counters else loss


def _ratio(part: Tensor | int, whole: Tensor) -> Tensor:
    return torch.where(whole > 0, part / whole, 0)


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, counters: list[SampleCounter], new: Tensor) -> Tensor:
        ctx.counters, ctx.new = counters, new
        return loss.clone()

    @staticmethod
    @_internals.not_traced
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        reached = [
            counter for counter in ctx.counters if _internals.accumulates_into(counter.parameters())
        ]
        counters = [counter for counter in reached if counter.begins_pass()]
        # Each distinct earlier count gets its own new total. When a loss reaches two optimizers,
        # one may be accumulating while the other has just stepped.
        totals = {
            id(t.samples): ctx.new + (0 if t.samples is None else t.samples) for t in counters
        }
        done: set[int] = set()
        for counter in counters:
            before, total = counter.samples, totals[id(counter.samples)]
            parameters = {id(p): p for p in counter.parameters() if id(p) not in done}
            done.update(parameters)
            if before is not None:
                _shrink_old(parameters.values(), _ratio(before, total))
                counter.listeners.on_rescale(_ratio(before, total))
                if len(totals) > 1:
                    _shrink_new(parameters.values(), _ratio(ctx.new, total))
            counter.samples = total
        if len(totals) == 1:
            incoming = incoming * _ratio(ctx.new, *totals.values()).to(incoming.dtype)
        return incoming, None, None


@torch.no_grad()
def _shrink_old(parameters: Iterable[Tensor], factor: Tensor) -> None:
    on = functools.cache(factor.to)
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(on(parameter.device))


def _shrink_new(parameters: Iterable[Tensor], factor: Tensor) -> None:
    on = functools.cache(factor.to)
    this_pass = _internals.EndOfBackward(lambda: remove_all(handles))

    def shrunk(gradient: Tensor) -> Tensor:
        return gradient * on(gradient.device) if this_pass.is_pending() else gradient

    handles = [p.register_hook(shrunk) for p in parameters if p.requires_grad]


def _reached_by(loss: Tensor) -> list[SampleCounter]:
    """Return the counters of the optimizers that the loss reaches, the newest first."""
    counters = sorted((t for t in _counters if t.parameters()), key=lambda counter: -counter.number)
    if len(counters) < 2:
        return counters
    leaves, seen = set(), set()
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            nodes += (following for following, _ in node.next_functions)
    return [counter for counter in counters if not leaves.isdisjoint(map(id, counter.parameters()))]
