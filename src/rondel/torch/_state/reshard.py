"""A shard is the part of a parameter, or of its state, that one rank keeps and updates.

A shard is a run of rows, and rows lie along the first dimension that is longer than 1. Gathering or
cutting a state dict calls `reshard`. What is read from a disk goes through `pieces` instead.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.torch._state.state_dicts import StateDict

State = dict[str, Any]
"""What an optimizer keeps for one parameter."""


class Rows(NamedTuple):
    start: int
    stop: int

    def overlap(self, other: "Rows") -> "Rows | None":
        start, stop = max(self.start, other.start), min(self.stop, other.stop)
        return Rows(start, stop) if start < stop else None

    def within(self, outer: "Rows") -> "Rows":
        return Rows(self.start - outer.start, self.stop - outer.start)


Shard = tuple[Rows, State]


def axis_of(shape: Sequence[int]) -> int:
    return next((axis for axis, length in enumerate(shape) if length > 1), 0)


def all_rows(parameter: Tensor) -> Rows:
    shape = parameter.shape
    return Rows(0, max(shape[axis_of(shape)], 1) if shape else 1)


def cut(tensor: Tensor, rows: Rows, axis: int) -> Tensor:
    """Return the rows as a view, or as a copy if the tensor is sparse."""
    narrow = tensor.narrow_copy if tensor.is_sparse else tensor.detach().narrow
    return narrow(axis, rows.start, rows.stop - rows.start)


def reshard(
    state_dict: StateDict,
    parameters: Mapping[Any, Tensor],
    *,
    wanted: Callable[[Tensor], Rows | None],
    saved: Callable[[Any, Rows], Iterable[Shard]],
) -> StateDict:
    """Return the folded state dict with the state of the `wanted` rows of each parameter.

    `saved(number, rows)` gives at least those shards of a parameter that overlap `rows`. State that
    belongs to no parameter is taken from `state_dict`.
    """
    states = {}
    for number, parameter in parameters.items():
        if rows := wanted(parameter):
            shards = [s for s in saved(number, rows) if s[0].overlap(rows) and not _is_empty(s[1])]
            if shards:
                states[number] = _join(sorted(shards, key=lambda shard: shard[0]), rows, parameter)
    shared = {key: value for key, value in state_dict["state"].items() if key not in parameters}
    return state_dict | {"state": states | shared}


def _is_empty(state: object) -> bool:
    """Do not ask for the state's truth value, since an optimizer may keep a bare tensor."""
    return state is None or (isinstance(state, dict) and not state)


def _join(shards: Sequence[Shard], wanted: Rows, parameter: Tensor) -> State:
    """Build the state of the wanted rows. A shard that has exactly those rows is not copied.

    A tensor of its shard's shape has a value for each element. All else is equal in every shard.
    """
    if shards[0][0] == wanted:
        return shards[0][1]
    axis, (first, state) = axis_of(parameter.shape), shards[0]
    shape = cut(parameter, first, axis).shape

    def joined(key: str) -> Tensor:
        runs = [cut(its[key], (r.overlap(wanted) or r).within(r), axis) for r, its in shards]
        if runs[0].is_sparse:
            return torch.cat(runs, axis)
        # Fused optimizers need state in the memory format of its parameter.
        like = cut(parameter, wanted, axis)
        new = torch.empty_like(like, dtype=runs[0].dtype, device=runs[0].device)
        for target, run in zip(new.split([r.shape[axis] for r in runs], axis), runs, strict=True):
            target.copy_(run)
        return new

    return {
        key: joined(key) if torch.is_tensor(value) and value.shape == shape else value
        for key, value in state.items()
    }
