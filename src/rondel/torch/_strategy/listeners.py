"""What builds up during a step, and counts only if the optimizer takes that step."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from rondel.torch import _internals


class Follower:
    """A reducer tells it what becomes of the gradients that have been reduced."""

    def drop(self) -> None:
        """They have been cleared, or their step was skipped."""
        raise NotImplementedError

    def shrink(self, factor: Tensor) -> None:
        """`weighted_loss` has multiplied them by this."""
        raise NotImplementedError

    def settle(self, optimizer: Optimizer, scale: Tensor | None, skipped: Tensor | None) -> None:
        """After a step, with its loss scale. A fused optimizer may have `skipped` it by itself."""
        raise NotImplementedError


class Followers(list[Follower]):
    _watched: Sequence[_internals.Stamp] = ()
    """The reduced gradients."""

    def watch(self, gradients: Iterable[Tensor | None]) -> None:
        if self:
            self._watched = [_internals.Stamp(g) for g in gradients if g is not None]

    def were_zeroed(self) -> bool:
        """By a model's `zero_grad(set_to_none=False)`, which tells nobody.

        Ask as the next pass begins. By then, that pass has added to one of them.
        """
        watched, self._watched = self._watched, ()
        if len(watched) < 2 or not all(stamp.is_changed() for stamp in watched):
            return False
        gradients = (stamp.tensor() for stamp in watched)
        return sum(bool(g.any()) for g in gradients if g is not None) <= 1

    def drop(self) -> None:
        self._watched = ()
        for follower in self:
            follower.drop()

    def shrink(self, factor: Tensor) -> None:
        self.watch(stamp.tensor() for stamp in self._watched)
        for follower in self:
            follower.shrink(factor)

    def settle(self, optimizer: Optimizer | None, scaler: GradScaler | None) -> None:
        if not self or optimizer is None:
            return
        scale = _internals.scale_of(scaler)
        overflow = vars(optimizer).get(_internals.SCALER_ATTRIBUTES[1])
        skipped = None if overflow is None else overflow.reshape(()) != 0
        with torch.no_grad():
            for follower in self:
                follower.settle(optimizer, None if scale is None else scale.clone(), skipped)
