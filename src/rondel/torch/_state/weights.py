"""Loads a model in place, so that a rank needs no second copy of its part of the weights."""

import copy
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import nn

from rondel.torch import _internals
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._state.boxes import Box, box_of, own_part
from rondel.torch._state.pieces import Piece, Split, fill, is_dense, is_tensor

Weights = dict[str, Any]
"""A model's state dict. In one that was saved, a tensor may be `Stored` or `Split`."""


def put_shards_back(model: nn.Module) -> None:
    """A forward pass with no backward pass leaves whole weights in FSDP's outermost module."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def take_dtensors(weights: Weights) -> dict[str, Any]:
    """Remove the entries of which each rank has a part, and return them."""
    return {name: weights.pop(name) for name in list(weights) if is_dtensor(weights[name])}


def memory_of(value: Any) -> Hashable | None:
    """Return a key that tied weights share, unless the value has no memory on this rank."""
    if not _has_shape(value) or not is_dense(part := own_part(value)) or not part.numel():
        return None
    return part.device, part.data_ptr(), part.dtype, part.shape, part.stride()


def ties_of(weights: Mapping[str, Any]) -> dict[str, Hashable]:
    """Return a key for each tensor, which tied ones share even on a rank whose part is empty."""
    keys = {name: memory_of(value) for name, value in weights.items()}
    for name in (name for name, key in keys.items() if key is None and is_dtensor(weights[name])):
        keys[name] = _internals.storage_of(own_part(weights[name])), weights[name].shape
    return {name: key for name, key in keys.items() if key is not None}


def require_fit(own: Weights, saved: Mapping[str, Any], source: str) -> None:
    """Raise for a misfit now, since `load_state_dict` would first change the other weights."""
    for name in [*own, *saved]:
        if name not in own or name not in saved:
            raise ValueError(f"only the {'model' if name in own else source} has {name}")
        if not _has_shape(own[name]):
            continue
        here, there = list(own[name].shape), list(saved[name].shape)
        if here != there:
            raise ValueError(f"{name} has the shape {here}, but {there} in the {source}")
        if own[name].is_meta and not getattr(saved[name], "is_meta", False):
            raise ValueError(
                f"{name} is on the meta device, where it can hold no values. Call distribute() "
                "with shard=3 first, or the model's to_empty()"
            )


def plan_load(
    model: nn.Module, own: Weights, saved: Mapping[str, Any], kept: Weights | None = None
) -> Callable[[], None]:
    """Return the function that loads the model, whose state dict is `own`. Nothing changes yet.

    The values are read straight into the model's tensors, which `load_state_dict` then gets in the
    place of copies, so that the model's hooks run. It also gets the entries in `kept`.
    """
    held = set(map(memory_of, [*model.parameters(), *model.buffers()]))
    plans: dict[str, Callable[[], Any]] = {}
    tied: dict[Hashable, Callable[[], Any]] = {}
    for name, value in saved.items():
        target, memory = own.get(name), memory_of(own.get(name))
        is_held = memory is not None and memory in held
        is_split = isinstance(value, Split)
        fits = (is_held or is_dtensor(target)) and (is_split or is_tensor(value))
        if fits and own[name].shape == value.shape and (is_split or is_dense(value)):
            box = box_of(target)
            pieces = (value if is_split else Split.of(value, value.shape)).pieces(box)
            plan = functools.partial(_filled, target, box, pieces, in_place=is_held)
            plans[name] = tied.setdefault(memory, functools.cache(plan)) if is_held else plan
        elif is_split:
            box = Box.whole(value.shape)
            plans[name] = functools.partial(_whole, box, value.pieces(box))
        else:
            plans[name] = functools.partial(copy.deepcopy, value)

    def load() -> None:
        state = OrderedDict(kept or {}) | {name: plan() for name, plan in plans.items()}
        # The attributes say which version of each module has saved the values.
        vars(state).update(getattr(saved if hasattr(saved, "__dict__") else own, "__dict__", {}))
        model.load_state_dict(state)

    return load


def _has_shape(value: Any) -> bool:
    return torch.is_tensor(value) and not nn.parameter.is_lazy(value)


def _filled(target: Any, box: Box, pieces: list[Piece], *, in_place: bool) -> Any:
    target = target.detach() if in_place else torch.empty_like(target)
    fill(own_part(target), box, pieces)
    return target


def _whole(box: Box, pieces: list[Piece]) -> torch.Tensor:
    return fill(torch.empty(box.shape, dtype=pieces[0][1].dtype, device="cpu"), box, pieces)
