"""Weighs every sample of a step the same, however they fall among ranks and micro-batches.

The gradients always hold the mean over the samples so far. So a pass that adds n samples to N
first shrinks them by N / (N + n). All counts stay tensors, so that a GPU's host never waits.

A rank that joins with local gradients can shrink them no more. So the other ranks stop shrinking
theirs too, and the reduced gradients are shrunk instead.
"""

import functools
import itertools
import numbers
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import _collectives
from rondel._collectives import handles
from rondel._collectives.specs import Sum
from rondel._runtime.process_sets import ProcessSet, global_process_set, ranks_of
from rondel.torch import _engine, _internals
from rondel.torch._comm import streams
from rondel.torch._comm.dtensors import whole_of
from rondel.torch._comm.tensors import ADAPTER, parameters_of
from rondel.torch._fsdp.forwarders import successor_of
from rondel.torch._overlap import parameter_guard
from rondel.torch._reducer.hooks import remove_all
from rondel.torch._reducer.sharded_grad import has_values
from rondel.torch._strategy.listeners import BucketFlags, Gradients, StepListener, StepListeners

_counters: "weakref.WeakSet[SampleCounter]" = weakref.WeakSet()
_numbers = itertools.count()


class SampleCounter(StepListener):
    """Counts the samples of which an optimizer's gradients are the mean."""

    def __init__(self, optimizer: Optimizer, listeners: StepListeners, *, sums: bool) -> None:
        self.sums = sums
        """True if the optimizer's reduction does not divide by the number of ranks."""
        self.model: weakref.WeakMethod | None = None
        """Returns the parameters of the model, if `distribute` has named one."""
        self._listeners = weakref.ref(listeners)  # The counter is one of them.
        self.samples: Tensor | None = None
        self.senders = 0
        """The number of ranks that hold local gradients of this step, or 0 if these are reduced."""
        self.frozen: Tensor | None = None
        """The samples at the time when a rank joined with local gradients."""
        self.number = next(_numbers)
        self._pass: _engine.EndOfBackward | None = None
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

    @property
    def listeners(self) -> StepListeners:
        return self._listeners() or StepListeners()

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
            with _internals.plain_tensors():  # Local gradients are guarded against the program.
                self._forget_if_zeroed()
        self._earlier = self.samples
        self._pass = _engine.EndOfBackward(self._after_reduction)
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
            used = [_has_values(g, samples.device) for g in gradients]
            self.samples = samples * torch.stack(used).any()
        elif not any(_has_values(g, g.device) for g in gradients):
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
        _engine.EndOfBackward(self._note_gradients)

    def _note_gradients(self) -> None:
        self._versions = self._current_versions()
        if self._capture is not None:
            self._of_graphs.update({id(gradient): gradient for gradient in self._gradients()})

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters() if parameter.grad is not None]

    def _current_versions(self) -> list[tuple[int, int]]:
        gradients = self._gradients()
        with _internals.plain_tensors():
            return list(zip(map(id, gradients), _internals.versions(gradients), strict=True))

    @_internals.not_traced
    def reset(self, *_: object) -> None:
        self.samples, self._capture = None, streams.capture()
        self.senders, self.frozen = 0, None

    def on_reduced(self, flags: BucketFlags, buckets: Sequence[Gradients]) -> None:
        self.senders = 0

    def factor_after_join(self) -> Tensor | float | None:
        frozen, self.frozen = self.frozen, None
        if self.samples is None:
            return None
        return 1.0 if frozen is None else _ratio(frozen, self.samples)

    def catch_up(self, from_source: Callable[[Any], Any]) -> None:
        samples = from_source(None if self.samples is None else self.samples.cpu())
        self.reset()
        if samples is not None and self.parameters():
            self.samples, self._versions = samples.to(self.parameters()[0].device), []

    def close(self) -> None:
        _counters.discard(self)

    def parameters(self) -> list[Tensor]:
        own = parameters_of(self._optimizer())
        of_model = self.model and self.model()
        return [*own, *(of_model() if of_model else ())] if own else []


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
    handle = _collectives.allreduce(
        ADAPTER, counts, "weighted_loss", Sum, process_set=process_set, in_place=True, wait=False
    )
    (operation,) = handles.operations_of(handle)
    handles.synchronize(handle)

    new, ranks = counts[0], len(ranks_of(process_set)) - operation.absent
    share = 1 if counters and all(counter.sums for counter in counters) else ranks
    # In float16, the factor for a large batch would be subnormal.
    dtype = torch.promote_types(loss_sum.dtype, torch.float32)
    loss = loss_sum.to(dtype) * _ratio(share, new).to(dtype)
    return _Accumulate.apply(loss, counters, new, ranks) if counters else loss


def _has_values(gradient: Tensor, device: torch.device) -> Tensor:
    if isinstance(flag := has_values(gradient), Tensor):
        return whole_of(flag).to(device)
    return torch.full((), flag, device=device)


def _ratio(part: Tensor | int, whole: Tensor) -> Tensor:
    return torch.where(whole > 0, part / whole, 0)


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, counters: list[SampleCounter], new: Tensor, ranks: int
    ) -> Tensor:
        ctx.counters, ctx.new, ctx.ranks = counters, new, ranks
        return loss.clone()

    @staticmethod
    @_internals.not_traced
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None, None]:
        reached = [c for c in ctx.counters if _engine.accumulates_into(c.parameters())]
        counters = [counter for counter in reached if counter.begins_pass()]
        if any(c.samples is not None and c.senders > ctx.ranks for c in counters):
            factor = _add_after_join(counters, ctx.new, ctx.ranks)
            return incoming * factor.to(incoming.dtype), None, None, None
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
            counter.samples, counter.senders = total, ctx.ranks
        if len(totals) == 1:
            incoming = incoming * _ratio(ctx.new, *totals.values()).to(incoming.dtype)
        return incoming, None, None, None


def _add_after_join(counters: Sequence[SampleCounter], new: Tensor, ranks: int) -> Tensor:
    """Count the new samples, and return the factor that gives them the earlier ones' weight."""
    first = counters[0]
    if first.samples is None or any(counter.samples is not first.samples for counter in counters):
        raise RuntimeError(
            "a rank called join() in the middle of a step, while optimizers that share a "
            "weighted_loss are at different points of theirs. Let each rank end on a whole step."
        )
    frozen, total = first.samples if first.frozen is None else first.frozen, first.samples + new
    frozen = frozen.where(frozen > 0, 1)  # Gradients of no samples are zeros, at any scale.
    for counter in counters:
        counter.frozen, counter.samples = frozen, total
    return new / frozen * (1 if first.sums else first.senders / ranks)


@torch.no_grad()
def _shrink_old(parameters: Iterable[Tensor], factor: Tensor) -> None:
    on = functools.cache(factor.to)
    gradients = [parameter.grad for parameter in parameters]
    for gradient in (gradient for gradient in gradients if gradient is not None):
        _internals.local_of(gradient).mul_(on(gradient.device))


def _shrink_new(parameters: Iterable[Tensor], factor: Tensor) -> None:
    on = functools.cache(factor.to)
    this_pass = _engine.EndOfBackward(lambda: remove_all(added))

    def shrunk(gradient: Tensor) -> Tensor:
        return gradient * on(gradient.device) if this_pass.is_pending() else gradient

    added = [p.register_hook(shrunk) for p in parameters if p.requires_grad]


def _reached_by(loss: Tensor) -> list[SampleCounter]:
    """Return the counters of the optimizers that the loss reaches, the newest first."""
    counters = sorted((t for t in _counters if t.parameters()), key=lambda counter: -counter.number)
    if len(counters) < 2:
        return counters
    leaves = {id(successor_of(leaf)) for leaf in _engine.leaves_behind([loss])}
    return [counter for counter in counters if not leaves.isdisjoint(map(id, counter.parameters()))]
