"""Finds the loss scale that an optimizer's gradients carry."""

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from rondel.torch import _internals

_latest_scaler: weakref.ref[GradScaler] | None = None


class LossScale:
    """The `GradScaler` of one optimizer, which is known from the scaler's first step on."""

    reference: weakref.ref[GradScaler] | None = None

    @property
    def scaler(self) -> GradScaler | None:
        return self.reference() if self.reference else None

    def during_backward(self) -> Tensor | None:
        """Return the scale. Before the first step, take the scaler that last scaled a loss."""
        scaler = self.reference or _latest_scaler
        return _internals.scale_of(scaler() if scaler else None)


@functools.cache
def track_latest_scaler() -> None:
    """Wrap `GradScaler.scale` for the whole process, so that `during_backward` has its fallback."""

    @functools.wraps(plain := GradScaler.scale)
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        global _latest_scaler
        _latest_scaler = weakref.ref(scaler)
        return plain(scaler, outputs)

    GradScaler.scale = scale  # type: ignore[method-assign, assignment]
