"""Checks the names of `distribute`'s options as a trainer is made, long before they are used."""

import inspect
from collections.abc import Mapping
from typing import Any

from rondel.torch.optimizer import DistributedOptimizer

_REFUSED = {
    "process_set": "the trainer splits its data, and reduces its metrics, over all ranks",
    "backward_passes_per_step": "the trainer decides when to step. Use its own accumulation",
    "named_parameters": "the names come from the trainer's model",
    "initialize": "the trainer moves the model, and loads its weights, itself",
}


def checked(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"rondel must be a dict of distribute()'s options, not {options!r}")
    _, *names = inspect.signature(DistributedOptimizer).parameters
    names.append("shard_units")
    for name in options or ():
        if name in _REFUSED:
            raise ValueError(f"{name} cannot be used in a trainer: {_REFUSED[name]}")
        if name not in names:
            known = ", ".join(other for other in names if other not in _REFUSED)
            raise TypeError(f"{name!r} is not an option of distribute(), which has {known}")
    return dict(options or {})
