"""`torch.compile` is kept out of the collectives, so a compiled step runs them as they are."""

import inspect
from collections.abc import Mapping
from typing import Any

from rondel.torch import _internals

_COLLECTIVES = "allreduce", "allgather", "alltoall", "broadcast", "reducescatter", "send", "recv"
_WAITS = "barrier", "join", "poll", "synchronize"


def keep_out_of_collectives(names: Mapping[str, Any]) -> None:
    """Mark the collectives among a module's names. Queries such as `rank()` can still be traced."""
    for name, value in names.items():
        is_call = name in _WAITS or any(word in name for word in _COLLECTIVES)
        if is_call and inspect.isfunction(function := inspect.unwrap(value)):
            _internals.not_traced(function)
