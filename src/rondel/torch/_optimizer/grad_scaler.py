"""Keeps torch's `GradScaler` from looking at gradients too early."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._optimizer.wrapper import Distributed
from rondel.torch._reducer.reducer import Reducer
from rondel.torch.compression._error_feedback import Feedback


@functools.cache
def reduce_before_unscaling() -> None:
    """A `GradScaler` that looked at local gradients would skip a step on some ranks only.

    It looks before `step()` is called, and has no hook, so its two methods are wrapped.
    """

    def reducing_first(method: Callable) -> Callable:
        @functools.wraps(method)
        @_internals.not_traced
        def wrapped(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(optimizer, Distributed) or not scaler.is_enabled():
                return method(scaler, optimizer, *args, **kwargs)
            if optimizer._may_be_in_flight():
                raise RuntimeError(
                    "with overlap_forward=True, the first layers are updated before the last ones' "
                    "gradients arrive, so a GradScaler cannot skip the step. Use bfloat16, which "
                    "needs no scaler, leave the option out, or call optimizer.synchronize() first."
                )
            if (trainer := optimizer._reducer or optimizer._deltas) is not None:
                trainer.scaler = weakref.ref(scaler)
            optimizer._reduce()
            if optimizer._deltas is not None:
                optimizer._deltas.share_overflow()
            if method.__name__ == "unscale_":
                _refuse_to_unscale_halves(optimizer)
            result = method(scaler, optimizer, *args, **kwargs)
            if method.__name__ == "step" and optimizer._reducer is not None:
                optimizer._reducer.start_over()  # which a step that was skipped has not done
            return result

        return wrapped

    for name in ("unscale_", "step"):
        setattr(torch.amp.GradScaler, name, reducing_first(getattr(torch.amp.GradScaler, name)))


_latest: "weakref.ref[torch.amp.GradScaler] | None" = None


def follow_scale(feedback: Feedback, reducer: Reducer) -> None:
    """Until the first step has shown which scaler is this optimizer's, it is the one last used."""
    _note_scalers()
    trainer = weakref.proxy(reducer)

    def scale_now() -> torch.Tensor | None:
        scaler = trainer.scaler or _latest
        return _internals.scale_of(scaler() if scaler else None)

    feedback.scale_now = scale_now


@functools.cache
def _note_scalers() -> None:
    @functools.wraps(plain := torch.amp.GradScaler.scale)
    def scale(scaler: Any, outputs: Any) -> Any:
        global _latest
        _latest = weakref.ref(scaler)
        return plain(scaler, outputs)

    torch.amp.GradScaler.scale = scale  # type: ignore[method-assign, assignment]


def _refuse_to_unscale_halves(optimizer: Distributed) -> None:
    has_masters = optimizer._shard_state is not None and optimizer._shard_state.shards.has_masters
    if has_masters and any(p.dtype is torch.float16 for p in parameters_of(optimizer)):
        raise ValueError(
            "float16 gradients would lose their small values if unscaled. Leave unscale_ out, as "
            "the step unscales their float32 copies, and clip with "
            "optimizer.clip_grad_norm_(max_norm * scaler.get_scale())."
        )
