"""Lets a feature follow the gradients of a step, though the reducer does not know the feature."""

import enum
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._strategy.config import Config

Gradients = Sequence[Tensor | None]
"""One entry for each parameter, which is None where the parameter has no gradient."""


class BucketFlags(enum.IntFlag):
    """Bits that travel with the buckets. Each rank receives the OR of all ranks' bits."""

    BEFORE_STEP = 1
    """Some rank reduces before `step()`, and so may change the result, as by clipping."""
    IN_STEP = 2
    """Some rank reduces only in `step()`."""
    UNBUCKETED = 4
    """Some gradient is sparse, or arrived after its bucket had left."""
    STALE = 8
    """Some gradient has changed since a copy of it was sent."""
    STATE_LOADED = 16
    """Some rank has loaded state into its sharded optimizer since the last step."""
    HOOKED = 32
    """The program has hooks on some rank that wait for the reduced gradients."""
    NOTES = 64
    """Some rank has more to compare, in a call that follows the reduction."""
    JOINED = 128
    """Some rank has joined, and will not hold the result. The core sets this bit."""


class StepListener:
    """Receives the events of each step. A subclass overrides the events that it needs."""

    accumulates = False
    """True if the listener builds up state that counts only once the optimizer steps."""

    def flags(self) -> int:
        """Return the `BucketFlags` that this rank adds to its last bucket."""
        return 0

    def on_bucket(self, number: int, gradients: Gradients, step: int) -> None:
        """Look at this rank's own gradients in a bucket that is about to leave."""

    def on_reduced(self, flags: BucketFlags, buckets: Sequence[Gradients]) -> None:
        """Look at all ranks' flags, and at the reduced gradients of each bucket."""

    def on_rescale(self, factor: Tensor) -> None:
        """Follow `weighted_loss`, which has multiplied the reduced gradients by `factor`."""

    def factor_after_join(self) -> Tensor | float | None:
        """Return the factor for gradients to which a joined rank has added, if it is known."""
        return None

    def on_discard(self) -> None:
        """Forget the step, since its gradients were cleared or it was skipped."""

    def on_step(self, optimizer: Optimizer, scale: Tensor | None, skipped: Tensor | None) -> None:
        """Keep what the step has built up. `scale` is the step's loss scale.

        A fused optimizer skips a step on its device, and `skipped` is then a true tensor.
        """

    def catch_up(self, from_source: Callable[[object], object]) -> None:
        """After `join()`, take over the state of the rank that has trained furthest."""


class StepListeners(list[StepListener]):
    """The listeners of one optimizer."""

    _reduced: Sequence[_internals.VersionedRef] = ()

    @property
    def accumulate(self) -> bool:
        return any(listener.accumulates for listener in self)

    def watch(self, gradients: Iterable[Tensor | None]) -> None:
        """Remember the reduced gradients, for `were_zeroed`."""
        if self and self.accumulate:
            self._reduced = [_internals.VersionedRef(g) for g in gradients if g is not None]

    def were_zeroed(self) -> bool:
        """Detect `model.zero_grad(set_to_none=False)`, which calls no hook, by the zeros.

        The reducer asks in the first hook of the next pass, which has written one gradient by then.
        """
        references, self._reduced = self._reduced, ()
        if len(references) < 2 or not all(reference.is_changed() for reference in references):
            return False
        gradients = (reference.tensor() for reference in references)
        return sum(bool(g.any()) for g in gradients if g is not None) <= 1

    def factor_after_join(self) -> Tensor | float | None:
        return next((f for each in self if (f := each.factor_after_join()) is not None), None)

    def on_discard(self) -> None:
        self._reduced = ()
        for listener in self:
            listener.on_discard()

    def on_rescale(self, factor: Tensor) -> None:
        self.watch(reference.tensor() for reference in self._reduced)
        for listener in self:
            listener.on_rescale(factor)

    def on_step(self, config: Config) -> None:
        if not (self and self.accumulate) or (optimizer := config.optimizer()) is None:
            return
        scale = _internals.scale_of(config.loss_scale.scaler)
        _, overflow = _internals.scaler_inputs(optimizer)
        skipped = None if overflow is None else overflow.reshape(()) != 0
        with torch.no_grad():
            for listener in self:
                listener.on_step(optimizer, None if scale is None else scale.clone(), skipped)
