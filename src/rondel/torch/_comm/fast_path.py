"""The native path of the usual blocking call: unnamed, among all ranks, on a plain tensor.

Any other call goes on to the Python function, as all do with a torch that lacks DLPack's C table.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rondel import _checks, _core
from rondel._collectives import specs
from rondel._collectives.specs import Average, Sum
from rondel._core import Kind
from rondel._runtime import world
from rondel.torch import _internals
from rondel.torch._comm.tensors import ADAPTER

Function = TypeVar("Function", bound=Callable)

_TYPES: list[type] = [Tensor, torch.nn.Parameter]
"""Only these exact types are taken, since a subclass may mean something else by its memory."""
_KEYWORDS = {
    Kind.ALLREDUCE: ("op", "algorithm"),
    Kind.REDUCESCATTER: ("op", None),
    Kind.BROADCAST: ("root_rank", None),
}
_COLLECTIVES = "reduce", "gather", "alltoall", "broadcast", "scatter", "send", "recv"
_WAITS = "barrier", "join", "poll", "synchronize"


def keep_compiler_out(names: Mapping[str, Any]) -> None:
    """Make a compiled step run a module's collectives as they are. `rank()` can still be traced."""
    for name, value in names.items():
        is_call = name in _WAITS or any(word in name for word in _COLLECTIVES)
        if is_call and inspect.isfunction(function := inspect.unwrap(value)):
            _internals.not_traced(function)


def native(kind: Kind, *, in_place: bool) -> _core.Shortcut:
    @_internals.not_traced
    def plan(tensor: Tensor, option: Any, algorithm: Any) -> _core.CollectiveSpec | None:
        if tensor.is_complex():  # DLPack does not say whether a tensor is conjugated.
            return None
        if kind in (Kind.ALLGATHER, Kind.ALLTOALL):
            return specs.movement(kind, ADAPTER, tensor.dtype)
        if kind is Kind.BROADCAST:
            is_rank = _checks.is_whole(option) and 0 <= option < 2**31
            return specs.movement(kind, ADAPTER, tensor.dtype, int(option)) if is_rank else None
        op = Average if option is None else option
        if kind is Kind.REDUCESCATTER and op not in (Average, Sum):
            return None
        how = algorithm if kind is Kind.ALLREDUCE else "auto"
        return specs.reduction(kind, ADAPTER, tensor.dtype, op, algorithm=how)

    return _core.Shortcut(
        in_place=in_place,
        types=_TYPES,
        exchange=getattr(Tensor, "__dlpack_c_exchange_api__", None),
        plan=plan,
        empty_like=torch.empty_like,
        stream_of=ADAPTER.stream,
    )


def shortcut(kind: Kind, *, in_place: bool = False) -> Callable[[Function], Function]:
    """Return a decorator that puts the native path before a function of `rondel.torch.mpi_ops`."""

    def wrap(general: Function) -> Function:
        option, algorithm = _KEYWORDS.get(kind, (None, None))
        front = native(kind, in_place=in_place).before(
            general, vars(world), option, algorithm, option_is_second=kind is Kind.BROADCAST
        )
        functools.update_wrapper(front, general)
        front.__module__ = "rondel.torch.mpi_ops"  # A pickle looks the function up there.
        return cast(Function, front)

    return wrap
