"""FSDP replaces each parameter. The old object then frees its memory, and stands for the new one.

A program may have kept the old one: in a list for clipping, or in a second optimizer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rondel.torch import _internals

_SUCCESSOR = "_rondel_successor"


class Forwarder(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _internals.map_tensors(successor_of, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(successor_of(self), name)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(successor_of(self))


def successor_of(tensor: Tensor) -> Tensor:
    """Return the parameter that an optimizer holds for an old one, or for a gathered one."""
    return vars(tensor).get(_SUCCESSOR, tensor)


def link(gathered: Tensor, shard: Tensor) -> None:
    vars(gathered)[_SUCCESSOR] = shard


def retire(old: Tensor, new: Tensor) -> None:
    vars(new).update(vars(old) | vars(new))  # Some optimizers read a parameter's attributes.
    for hook in _internals.hook_tables(old)[1].values():
        new.register_post_accumulate_grad_hook(hook)
    old.grad, old.data = None, torch.empty(0, dtype=old.dtype, device=old.device)
    link(old, new)
    old.__class__ = Forwarder


def repoint(optimizer: Optimizer) -> None:
    """Give the optimizer the new parameters. Its groups and its state stay the same objects."""
    for group in getattr(optimizer, "param_groups", ()):
        for index, old in enumerate(group["params"]):
            if type(old) is Forwarder:
                group["params"][index] = new = successor_of(old)
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
