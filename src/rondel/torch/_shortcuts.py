"""The native way of the usual blocking call: unnamed, among all ranks, on a plain CPU tensor.

Each takes a group, the tensor, an op or a root, and an algorithm. It returns the result, or `None`
for a call that must go the general way. With a torch that lacks DLPack's C table, all must.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rondel import _core, _recipes
from rondel._core import Kind
from rondel._recipes import Average, Sum
from rondel.torch._tensors import LIBRARY


def _shortcut(kind: Kind, in_place: bool = False) -> Callable[..., Tensor | None]:
    def plan(tensor: Tensor, option: Any, algorithm: Any) -> _core.Recipe | None:
        if tensor.is_complex():  # DLPack does not say whether it is conjugated
            return None
        if kind in (Kind.ALLGATHER, Kind.ALLTOALL):
            return _recipes.movement(kind, LIBRARY, tensor.dtype)
        if kind is Kind.BROADCAST:
            is_rank = option is not None and 0 <= option < 2**31
            return _recipes.movement(kind, LIBRARY, tensor.dtype, int(option)) if is_rank else None
        if kind is Kind.REDUCESCATTER and option not in (Average, Sum):
            return None
        op = Average if option is None else option
        return _recipes.reduction(kind, LIBRARY, tensor.dtype, op, 1.0, 1.0, algorithm, "")

    exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    types = Tensor, torch.nn.Parameter
    return _core.Shortcut(in_place, types, exchange, plan, torch.empty_like).run


allreduce, allreduce_ = _shortcut(Kind.ALLREDUCE), _shortcut(Kind.ALLREDUCE, in_place=True)
broadcast, broadcast_ = _shortcut(Kind.BROADCAST), _shortcut(Kind.BROADCAST, in_place=True)
allgather, alltoall = _shortcut(Kind.ALLGATHER), _shortcut(Kind.ALLTOALL)
reducescatter = _shortcut(Kind.REDUCESCATTER)
