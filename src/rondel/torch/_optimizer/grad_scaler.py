"""Keeps torch's `GradScaler` from looking at gradients before they are reduced.

A scaler that looked at local gradients would skip a step on some ranks only. It looks before
`optimizer.step()` is called and has no hook, so two of its methods are wrapped for the process.
"""

import functools
import weakref
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._optimizer import plain_optimizers
from rondel.torch._optimizer.attachment import Attachment
from rondel.torch._optimizer.wrapper import WrappedOptimizer


@functools.cache
def wrap_grad_scaler() -> None:
    @functools.wraps(plain_unscale := GradScaler.unscale_)
    @_internals.not_traced
    def unscale_(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if attachment := _reduce_first(scaler, optimizer):
            attachment.update.before_unscale(optimizer)
        result = plain_unscale(scaler, optimizer, *args, **kwargs)
        if attachment:
            attachment.strategy.trust_gradients()
        return result

    @functools.wraps(plain_step := GradScaler.step)
    @_internals.not_traced
    def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        attachment = _reduce_first(scaler, optimizer)
        result = plain_step(scaler, optimizer, *args, **kwargs)
        if attachment:
            attachment.strategy.after_scaler_step()
        return result

    GradScaler.unscale_, GradScaler.step = unscale_, step  # type: ignore[method-assign, assignment]


def _reduce_first(scaler: GradScaler, optimizer: Optimizer) -> Attachment | None:
    if not scaler.is_enabled():
        return None
    if not isinstance(optimizer, WrappedOptimizer):
        plain_optimizers.before_use(optimizer)
        return None
    attachment = optimizer._rondel
    if attachment.may_be_in_flight:
        raise RuntimeError(
            "with overlap_forward=True, the first layers are updated before the last ones' "
            "gradients arrive, so a GradScaler cannot skip the step. Use bfloat16, which "
            "needs no scaler, leave the option out, or call optimizer.synchronize() first."
        )
    attachment.strategy.config.loss_scale.reference = weakref.ref(scaler)
    attachment.strategy.before_unscale()
    return attachment
