"""Loads a checkpoint into a model and an optimizer, whatever their stage and number of ranks."""

import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from rondel.torch._checkpoints import background, saved
from rondel.torch._checkpoints.participants import Participants
from rondel.torch._checkpoints.saved import Plan, Save
from rondel.torch._state import extra_state, own_state, weights
from rondel.torch._state.pieces import Split
from rondel.torch._state.state_dicts import numbered, require_kind
from rondel.torch._state.stateful import state_owners
from rondel.torch._state.update import Update


def load_checkpoint(folder: str | os.PathLike, model: nn.Module, optimizer: Optimizer) -> Any:
    """Load the checkpoint in `folder`, and return its `extra`. Every rank calls this.

    Any number of ranks may have saved it, at any stage. The optimizer may be sharded, or not, or a
    plain one in a process that has not called `init()`.
    """
    ranks, update = Participants.of(optimizer, "load_checkpoint()"), state_owners(optimizer).update
    background.finish(ranks)
    if update.is_closed:  # The optimizer needs the whole state, to go on alone.
        update = Update()
    extra = None

    def plan(save: Save) -> Plan:
        nonlocal extra
        extra, own, stored = save.common["extra"], model.state_dict(), save.weights()
        weights.require_fit(own, stored, "checkpoint")
        require_kind(optimizer, save.common["kind"])
        entry, saved_ranks = save.common.get(extra_state.KEY, (None, 0))
        extra_state.check(entry)
        entry = extra_state.redistribute(
            entry, save.residuals, saved_ranks=saved_ranks, rank=ranks.rank, ranks=ranks.count
        )
        load_model = weights.plan_load(model, own, stored)
        read_state = _plan_state(save, model, optimizer, update)

        def load() -> None:
            update.forget_state(optimizer)
            load_model()
            update.load_local_state_dict(optimizer, read_state())
            extra_state.load(optimizer, entry)

        return load

    saved.load_latest(Path(folder), ranks, plan)
    return extra


def _plan_state(
    save: Save, model: nn.Module, optimizer: Optimizer, update: Update
) -> Callable[[], dict[str, Any]]:
    """Plan this rank's local state dict. Parameters are matched by their names in the model."""
    common, by_name = save.common, dict(model.named_parameters())
    state_dict = common["optimizer"]
    parameters = numbered(optimizer, state_dict)
    number_of = {id(parameter): number for number, parameter in parameters.items()}
    groups = enumerate(state_dict["param_groups"])
    group_of = {number: index for index, group in groups for number in group["params"]}
    states: dict[Tensor, Split] = {}
    listed = zip(common["numbers"], common["names"], common["shapes"], strict=True)
    for position, (number, name, shape) in enumerate(listed):
        parameter = by_name.get(name, parameters[number])
        if id(parameter) not in number_of or list(parameter.shape) != shape:
            raise ValueError(f"the optimizer lacks {name or 'a parameter'}, of shape {shape}")
        if group_of[number] != group_of[number_of[id(parameter)]]:
            raise ValueError(f"{name} was in group {group_of[number]}, and is now in another")
        states[parameter] = save.state(position)
    read = own_state.plan(optimizer, update, state_dict, states)
    local = functools.partial(copy.deepcopy, save.local()["state"])
    return lambda: (own := read()) | {"state": own["state"] | local()}
