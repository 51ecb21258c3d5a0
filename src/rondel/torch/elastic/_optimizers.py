"""An optimizer's state, in a form that fits any number of ranks and any order of parameters."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel.torch._sharding.state import ShardState, folded, numbered, unfolded
from rondel.torch._state import extra_state, transfer
from rondel.torch._state.reshard import Piece, assemble, whole_of
from rondel.torch.averaging._replicas import Replicas

Pieces = dict[Any, tuple[tuple[int, int], dict[str, Any]]]
"""By a parameter's name, or else its number: the rows that one rank has, and their state."""


def sharding_of(optimizer: Optimizer) -> ShardState | None:
    sharding = getattr(optimizer, "_shard_state", None)
    return sharding if sharding is not None and sharding.shards.process_set is not None else None


def has_own_part(optimizer: Optimizer) -> bool:
    return sharding_of(optimizer) is not None or extra_state.holder_of(optimizer) is not None


def take(optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """What counts on rank 0 only, and what is this rank's own. Neither is a copy."""
    common, pieces = _take_plain(optimizer)
    if not has_own_part(optimizer):
        return common, None
    entry, holder = extra_state.save(optimizer), extra_state.holder_of(optimizer)
    own = {"pieces": pieces, "extras": entry["own"] if entry else {}, "weights": {}}
    if isinstance(holder, Replicas) and entry and entry["facts"]["is_apart"]:
        keys = extra_state.keys_of(optimizer)
        own["weights"] = {keys[parameter]: parameter.detach() for parameter in holder.moved()}
    return common | {"extras": extra_state.without_own(entry)}, own


def give(
    optimizer: Optimizer, common: dict[str, Any], by_rank: Sequence[Any], is_own_copy: bool
) -> None:
    """It copies what it needs. `by_rank` has all ranks' parts, or else only this rank's own."""
    _give_plain(optimizer, common, [own["pieces"] for own in by_rank])
    places = (1, 0, 1) if is_own_copy else (len(by_rank), rondel.rank(), rondel.size())
    entry = extra_state.taken_over(common.get("extras"), lambda r: by_rank[r]["extras"], *places)
    extra_state.load(optimizer, entry)
    # Replicas that were apart go on from their mean, so that no rank's steps are lost.
    for parameter, key in extra_state.keys_of(optimizer).items():
        if weights := [own["weights"][key] for own in by_rank if key in own["weights"]]:
            wide = torch.promote_types(parameter.dtype, torch.float32)
            total = functools.reduce(torch.add, (one.to(wide) for one in weights))
            parameter.detach().copy_(total / len(weights))


def _take_plain(optimizer: Optimizer) -> tuple[dict[str, Any], Pieces]:
    sharding = sharding_of(optimizer)
    state_dict = sharding.local(optimizer) if sharding else extra_state.plain_state(optimizer)
    parameters = numbered(optimizer, state_dict)
    keys = _keys(optimizer, parameters)
    common = {"kind": type(optimizer).__name__, "state_dict": state_dict, "keys": keys}
    if sharding is None:
        return common, {}
    states, pieces = dict(state_dict["state"]), {}
    for number, parameter in parameters.items():
        if (piece := sharding.shards.piece_of(parameter)) and number in states:
            pieces[keys[number]] = (piece.start, piece.stop), states.pop(number)
    return common | {"state_dict": state_dict | {"state": states}}, pieces


def _give_plain(optimizer: Optimizer, common: dict[str, Any], by_rank: Sequence[Pieces]) -> None:
    if common["kind"] not in (kind.__name__ for kind in type(optimizer).__mro__):
        raise ValueError(f"it is of {common['kind']}, not of {type(optimizer).__name__}")
    state_dict, sharding = folded(common["state_dict"]), sharding_of(optimizer)
    parameters = numbered(optimizer, state_dict)
    number_of = {key: number for number, key in _keys(optimizer, parameters).items()}
    has_same_names = set(number_of) == set(common["keys"].values())
    states = {key: state for key, state in state_dict["state"].items() if key not in parameters}
    if sharding is not None:
        sharding.shards.refresh(optimizer)
    for saved, key in common["keys"].items():
        number = number_of[key] if has_same_names else saved
        parameter = parameters[number]
        whole = whole_of(parameter.shape)
        parts = [(Piece(*own[key][0]), own[key][1]) for own in by_rank if key in own]
        if saved in state_dict["state"]:
            parts = [(whole, state_dict["state"][saved])]
        wanted = sharding.shards.piece_of(parameter) if sharding else whole
        if parts and wanted is not None:
            states[number] = assemble(parts, wanted, parameter)
    own = copy.deepcopy(state_dict | {"state": states})
    if sharding is None:
        transfer.load(optimizer, unfolded(own))
    else:
        with transfer.same_containers(optimizer):
            sharding.load(optimizer, own, is_local=True)


def _keys(optimizer: Optimizer, parameters: dict[Any, Tensor]) -> dict[Any, Any]:
    names = getattr(optimizer, "_names", {})
    return {number: names.get(id(parameter), number) for number, parameter in parameters.items()}
