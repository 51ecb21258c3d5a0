"""A sum over the ranks that autograd, `torch.func` and TorchScript can all differentiate.

`torch.func` needs an autograd function, and TorchScript an operator, so there is one of each.
"""

from typing import Any

import torch
from torch import Tensor

from rondel import _collectives
from rondel._collectives.specs import Sum
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._internals import not_traced

_sets: dict[int, ProcessSet] = {}
_library = torch.library.Library("rondel", "FRAGMENT")


def number_of(process_set: ProcessSet) -> int:
    """Return a number that stands for the set in a script, which can hold no Python object."""
    _sets[number := process_set.process_set_id or 0] = process_set
    return number


@not_traced
def total_(tensor: Tensor, name: str, process_set: ProcessSet) -> Tensor:
    return _collectives.allreduce(
        ADAPTER, tensor, name=name, op=Sum, process_set=process_set, in_place=True
    )


def _total(tensor: Tensor, name: str, number: int) -> Tensor:
    if not world.is_initialized():  # A saved script may be trained by one process.
        return tensor.clone()
    return total_(tensor.clone(), name, _sets.get(number, global_process_set))


class Total(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, name: str, number: int) -> Tensor:
        return _total(tensor, name, number)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, ctx.label, ctx.number = inputs

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        return Total.apply(incoming, f"gradient of {ctx.label}", ctx.number), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return Total.apply(tangent, f"tangent of {ctx.label}", ctx.number)

    @staticmethod
    def vmap(_: Any, axes: tuple, tensor: Tensor, name: str, number: int) -> tuple[Tensor, int]:
        return Total.apply(tensor.movedim(axes[0], 0), name, number), 0


_library.define(
    "total(Tensor tensor, str name, int number) -> Tensor", alias_analysis="CONSERVATIVE"
)
_library.impl("total", Total.apply, "CompositeImplicitAutograd")
