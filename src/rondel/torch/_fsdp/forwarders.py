"""FSDP replaces each parameter. The old object then frees its memory, and stands for the new one.

A program may have kept the old one: in a list for clipping, or in a second optimizer.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._comm import dtensors

_SUCCESSOR = "_rondel_successor"


class Forwarder:
    """A mixin for the class of the old parameter."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _internals.map_tensors(successor_of, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)[_SUCCESSOR], name)

    def __repr__(self) -> str:
        return repr(vars(self)[_SUCCESSOR])


@functools.cache
def _forwarding(kind: type) -> type:
    return type(kind.__name__, (Forwarder, kind), {"__slots__": ()})


def successor_of(tensor: Tensor) -> Tensor:
    """Return the parameter that an optimizer holds for an old one, or for a gathered one."""
    return vars(tensor).get(_SUCCESSOR, tensor)


def link(gathered: Tensor, shard: Tensor) -> None:
    vars(gathered)[_SUCCESSOR] = shard


def retire(old: Tensor, new: Tensor) -> None:
    vars(new).update(vars(old) | vars(new))  # Some optimizers read a parameter's attributes.
    for hook in _internals.hook_tables(old)[1].values():
        new.register_post_accumulate_grad_hook(hook)
    if (gradient := old.grad) is not None:
        new.grad = dtensors.spread_like(new, dtensors.part_like(new, dtensors.whole_of(gradient)))
    old.grad, own = None, _internals.local_of(old)
    own.data = torch.empty(0, dtype=own.dtype, device=own.device)
    link(old, new)
    old.__class__ = _forwarding(type(old))


def repoint(optimizer: Optimizer) -> None:
    """Give the optimizer the new parameters. Its groups and its state stay the same objects."""
    for group in getattr(optimizer, "param_groups", ()):
        for index, old in enumerate(group["params"]):
            if issubclass(type(old), Forwarder):
                group["params"][index] = new = successor_of(old)
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
