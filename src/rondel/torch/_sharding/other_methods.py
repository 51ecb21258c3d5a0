"""Some optimizers move the weights outside `step()`, from state of which each rank has only a part.

A schedule-free optimizer does so in `train()` and `eval()`. After those two, the ranks gather the
weights. Any other method raises if it moves a weight, since the other ranks may not be calling it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._comm.tensors import parameters_of

_MODES = "train", "eval"
_running: set[int] = set()
"""The ids of the optimizers that are inside one of these methods, which may call another."""


def overrides_for(plain: type) -> dict[str, Callable]:
    """Return a wrapper for each public method that the class has added to torch's optimizer."""
    methods = inspect.getmembers(plain, inspect.isfunction)
    return {
        name: _following(name, method)
        for name, method in methods
        if not name.startswith("_") and not hasattr(Optimizer, name)
        if inspect.isfunction(inspect.getattr_static(plain, name))
    }


def _following(name: str, method: Callable) -> Callable:
    @functools.wraps(method)
    def follow(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not (update := optimizer._rondel.update).is_sharded or id(optimizer) in _running:
            return method(optimizer, *args, **kwargs)
        parameters = [p for p in parameters_of(optimizer) if p.requires_grad]
        before = list(_internals.versions(parameters))
        _running.add(id(optimizer))
        try:
            result = method(optimizer, *args, **kwargs)
        finally:
            _running.discard(id(optimizer))
        if name in _MODES:
            update.gather_weights(optimizer, f"{name}()")
        elif list(_internals.versions(parameters)) != before:
            raise RuntimeError(
                f"{type(optimizer).__name__}.{name}() has moved weights, but with shard=True it "
                "sees only this rank's part of the state. Leave shard=True out."
            )
        return result

    return follow
