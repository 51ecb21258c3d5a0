"""Stores an optimizer's state in a form that fits any number of ranks and order of parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from rondel._runtime import world
from rondel.torch._state import extra_state, own_state, state_dicts, transfer
from rondel.torch._state.boxes import Box
from rondel.torch._state.pieces import Split
from rondel.torch._state.reshard import Rows
from rondel.torch._state.stateful import state_owners

Shards = dict[Any, tuple[tuple, dict[str, Any]]]
"""One rank's box of each parameter, with its state, by the parameter's name or number."""


def has_own_part(optimizer: Optimizer) -> bool:
    owners = state_owners(optimizer)
    return owners.update.is_sharded or owners.stateful is not None


def export(optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the part that counts only on rank 0, and this rank's own part. Neither is a copy."""
    owners = state_owners(optimizer)
    update = owners.update
    state_dict = (update.local_state_dict if update.is_sharded else update.state_dict)(optimizer)
    parameters = state_dicts.numbered(optimizer, state_dict)
    key_of, shards = extra_state.keys_of(optimizer), {}
    keys = {number: key_of[parameter] for number, parameter in parameters.items()}
    for number, parameter in parameters.items() if update.is_sharded else ():
        if (box := own_state.own_box(update, parameter)) and number in state_dict["state"]:
            shards[keys[number]] = tuple(box), state_dict["state"].pop(number)
    common = {"kind": type(optimizer).__name__, "state_dict": state_dict, "keys": keys}
    if not has_own_part(optimizer):
        return common, None
    entry = extra_state.save(optimizer)
    local = owners.stateful.local_weights() if owners.stateful else []
    weights = {key_of[parameter]: parameter.detach() for parameter in local}
    own = {"pieces": shards, "extras": entry["own"] if entry else {}, "weights": weights}
    return common | {"extras": extra_state.without_own(entry)}, own


def restore(
    optimizer: Optimizer, common: dict[str, Any], by_rank: Sequence[Any], *, is_own_copy: bool
) -> None:
    """Load copies. `by_rank` has all ranks' parts or, with `is_own_copy`, only this rank's."""
    _restore_state_dict(optimizer, common, [own["pieces"] for own in by_rank])
    entry = extra_state.redistribute(
        common.get("extras"),
        lambda rank: by_rank[rank]["extras"],
        saved_ranks=1 if is_own_copy else len(by_rank),
        rank=0 if is_own_copy else world.rank(),
        ranks=1 if is_own_copy else world.size(),
    )
    extra_state.load(optimizer, entry)
    # Replicas that differed go on from their mean, so that no rank's steps are lost.
    for parameter, key in extra_state.keys_of(optimizer).items():
        if weights := [own["weights"][key] for own in by_rank if key in own["weights"]]:
            wide = torch.promote_types(parameter.dtype, torch.float32)
            total = functools.reduce(torch.add, (one.to(wide) for one in weights))
            parameter.detach().copy_(total / len(weights))


def _restore_state_dict(
    optimizer: Optimizer, common: dict[str, Any], by_rank: Sequence[Shards]
) -> None:
    state_dicts.require_kind(optimizer, common["kind"])
    state_dict, update = state_dicts.folded(common["state_dict"]), state_owners(optimizer).update
    parameters = state_dicts.numbered(optimizer, state_dict)
    key_of, saved_keys = extra_state.keys_of(optimizer), common["keys"]
    saved_number_of = {key: number for number, key in saved_keys.items()}
    has_same_names = set(key_of.values()) == set(saved_number_of)

    saved = {}
    for number, parameter in parameters.items():
        then = saved_number_of[key_of[parameter]] if has_same_names else number
        if then in state_dict["state"]:
            saved[parameter] = Split.of(state_dict["state"][then], parameter.shape)
        elif split := _split(by_rank, saved_keys[then], parameter.shape):
            saved[parameter] = split
    read = own_state.plan(optimizer, update, state_dict, saved)
    update.forget_state(optimizer)
    own = read()
    with transfer.same_containers(optimizer):
        update.load_local_state_dict(optimizer, own)
    # State that went with master weights is float32, which an optimizer without them cannot use.
    had_masters = any(state_dicts.has_master(state) for state in own["state"].values())
    if not (update.is_sharded or update.has_master_weights or had_masters):
        transfer.restore_dtypes(optimizer, own)


def _split(by_rank: Sequence[Shards], key: Any, shape: tuple[int, ...]) -> Split | None:
    found = {rank: shards[key] for rank, shards in enumerate(by_rank) if key in shards}
    # Format 1 has a run of rows in the place of a box.
    boxes = {
        rank: Box.of_rows(shape, Rows(*place)) if isinstance(place[0], int) else Box(*place)
        for rank, (place, _) in found.items()
    }
    return Split(shape, boxes, lambda rank: found[rank][1]) if found else None
