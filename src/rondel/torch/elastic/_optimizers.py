"""An optimizer's state, in a form that fits any number of ranks and any order of parameters."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rondel.torch import _outlines
from rondel.torch._pieces import Piece, assemble, whole_of
from rondel.torch._shard_state import ShardState, folded, numbered, unfolded

Pieces = dict[Any, tuple[tuple[int, int], dict[str, Any]]]
"""By a parameter's name, or else its number: the rows that one rank has, and their state."""


def sharding_of(optimizer: Optimizer) -> ShardState | None:
    sharding = getattr(optimizer, "_shard_state", None)
    return sharding if sharding is not None and sharding.shards.process_set is not None else None


def take(optimizer: Optimizer) -> tuple[dict[str, Any], Pieces | None]:
    """What is alike on all ranks, and what is this rank's own. Neither is a copy."""
    sharding = sharding_of(optimizer)
    state_dict = sharding.local(optimizer) if sharding else optimizer.state_dict()
    parameters = numbered(optimizer, state_dict)
    keys = _keys(optimizer, parameters)
    common = {"kind": type(optimizer).__name__, "state_dict": state_dict, "keys": keys}
    if sharding is None:
        return common, None
    states, pieces = dict(state_dict["state"]), {}
    for number, parameter in parameters.items():
        if (piece := sharding.shards.piece_of(parameter)) and number in states:
            pieces[keys[number]] = (piece.start, piece.stop), states.pop(number)
    return common | {"state_dict": state_dict | {"state": states}}, pieces


def give(optimizer: Optimizer, common: dict[str, Any], by_rank: Sequence[Pieces]) -> None:
    """It copies what it needs. `by_rank` must cover this rank's pieces."""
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
        _outlines.load(optimizer, unfolded(own))
    else:
        with _outlines.same_containers(optimizer):
            sharding.load(optimizer, own, is_local=True)


def _keys(optimizer: Optimizer, parameters: dict[Any, Tensor]) -> dict[Any, Any]:
    names = getattr(optimizer, "_names", {})
    return {number: names.get(id(parameter), number) for number, parameter in parameters.items()}
