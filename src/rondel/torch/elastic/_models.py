"""Stores a model's weights in a form that fits any stage and any number of ranks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rondel._collectives.objects import broadcast_object
from rondel._elastic.commits.snapshot import Snapshot
from rondel.torch import functions
from rondel.torch._state import weights
from rondel.torch._state.boxes import Box, box_of, own_part
from rondel.torch._state.pieces import Split
from rondel.torch._state.weights import Weights

Parts = dict[str, tuple[tuple[int, ...], tuple, torch.Tensor]]
"""By the name of each `DTensor`: its shape, one rank's box of it, and that box's values."""


def export(model: nn.Module) -> tuple[Weights, Parts | None]:
    """Return the part that counts only on rank 0, and this rank's own part. Neither is a copy."""
    whole = model.state_dict()
    split = weights.take_dtensors(whole)
    ties: dict[Any, Any] = {}
    own = {
        name: (tuple(tensor.shape), tuple(box_of(tensor)), own_part(tensor))
        for name, tensor in split.items()
    }
    for name, key in weights.ties_of(split).items():
        own[name] = ties.setdefault(key, own[name])  # A snapshot copies each object once.
    return whole, own or None


def restore(model: nn.Module, common: Weights, by_rank: Sequence[Parts]) -> None:
    """`by_rank` has the parts of all ranks, or only this rank's."""
    for name, (shape, _, _) in by_rank[0].items() if by_rank else ():
        boxes = {rank: Box(*parts[name][1]) for rank, parts in enumerate(by_rank)}
        common[name] = Split(shape, boxes, functools.partial(_values, by_rank, name))
    weights.plan_load(model, model.state_dict(), common)()


def sync(model: nn.Module) -> None:
    """Give every rank the first one's whole tensors. The ranks' parts are one model already."""
    state = model.state_dict()
    whole = dict(state)
    weights.take_dtensors(whole)
    tensors = {name: value for name, value in whole.items() if torch.is_tensor(value)}
    # A module's extra state is no view of anything, so it has to be loaded.
    extra = {name: value for name, value in whole.items() if name.endswith("_extra_state")}
    functions.broadcast_parameters({n: t for n, t in tensors.items() if n not in extra}, 0)
    if rest := {name: whole[name] for name in whole if name in extra or name not in tensors}:
        state.update(broadcast_object(Snapshot.of(rest), name="extra state").load())
        model.load_state_dict(state)


def _values(by_rank: Sequence[Parts], name: str, rank: int) -> Any:
    return by_rank[rank][name][2]
