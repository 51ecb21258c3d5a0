"""Keeps torch's `GradScaler` from looking at gradients too early."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from rondel.torch._methods import Distributed
from rondel.torch._tensors import parameters_of


@functools.cache
def reduce_before_unscaling() -> None:
    """A `GradScaler` that looked at local gradients would skip a step on some ranks only.

    It looks before `step()` is called, and has no hook, so its two methods are wrapped.
    """

    def reducing_first(method: Callable) -> Callable:
        @functools.wraps(method)
        def wrapped(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if isinstance(optimizer, Distributed) and scaler.is_enabled():
                if (trainer := optimizer._reducer or optimizer._deltas) is not None:
                    trainer.scaler = weakref.ref(scaler)
                optimizer._reduce()
                if optimizer._deltas is not None:
                    optimizer._deltas.share_overflow()
                if method.__name__ == "unscale_":
                    _refuse_to_unscale_halves(optimizer)
            return method(scaler, optimizer, *args, **kwargs)

        return wrapped

    for name in ("unscale_", "step"):
        setattr(torch.amp.GradScaler, name, reducing_first(getattr(torch.amp.GradScaler, name)))


def _refuse_to_unscale_halves(optimizer: Distributed) -> None:
    has_masters = optimizer._shard_state is not None and optimizer._shard_state.shards.has_masters
    if has_masters and any(p.dtype is torch.float16 for p in parameters_of(optimizer)):
        raise ValueError(
            "float16 gradients would lose their small values if unscaled. Leave unscale_ out, as "
            "the step unscales their float32 copies, and clip with "
            "optimizer.clip_grad_norm_(max_norm * scaler.get_scale())."
        )
