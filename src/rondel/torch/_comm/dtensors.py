"""Cuts whole tensors as a DTensor is cut, and joins the parts again. Plain tensors pass through.

torch takes a second to import its DTensor, so nothing here does that before one exists.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel.torch import _internals

_LOADED = "_rondel_loaded"
"""An attribute of a part's storage, which the entries of a `state_dict()` share."""


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and hasattr(type(tensor), "device_mesh")


def are_cut_alike(one: Any, other: Any) -> bool:
    if not (is_dtensor(one) and is_dtensor(other)):
        return False
    return (one.device_mesh, one.placements) == (other.device_mesh, other.placements)


def count_parts(like: Any) -> int:
    """Return into how many different parts the tensor is cut."""
    if not is_dtensor(like):
        return 1
    sizes = zip(like.device_mesh.shape, like.placements, strict=True)
    return math.prod(size for size, how in sizes if not (how.is_replicate() or how.is_partial()))


def spread_like(like: Any, part: Tensor) -> Tensor:
    """Return the DTensor of which this rank has `part`."""
    from torch.distributed.tensor import DTensor

    form: Any = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(part, like.device_mesh, like.placements, **form)


@torch.no_grad()
def part_like(like: Any, whole: Tensor) -> Tensor:
    """Return this rank's part of `whole`, in memory of its own. Nothing is sent."""
    if not is_dtensor(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    spread = distribute_tensor(
        whole.detach(), like.device_mesh, like.placements, src_data_rank=None
    )
    return _internals.local_of(spread).reshape(_internals.local_of(like).shape).clone()


@torch.no_grad()
def whole_of(tensor: Any) -> Tensor:
    """Join the parts. Every rank of the tensor's mesh calls this."""
    return _internals.settled(tensor.full_tensor()) if is_dtensor(tensor) else tensor


def loaded_into(tensor: Tensor) -> list[Tensor]:
    """Return the list that keeps for a broadcast the whole that this part was loaded from."""
    return vars(_internals.local_of(tensor).untyped_storage()).setdefault(_LOADED, [])


@torch.no_grad()
def assign(tensor: Tensor, whole: Tensor) -> None:
    """Overwrite this rank's part with that of `whole`."""
    _internals.local_of(tensor).detach().copy_(part_like(tensor, whole))


@torch.no_grad()
def equalize(tensor: Any) -> None:
    """Give the ranks that hold the same part the values that the first of them has."""
    for axis, how in enumerate(tensor.placements):
        if how.is_replicate() and (part := _internals.local_of(tensor).detach()).numel():
            dist.broadcast(part, group=tensor.device_mesh.get_group(axis), group_src=0)
