"""The optimizer's state of this rank's boxes, which checkpoints and elastic commits store."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.torch._comm.dtensors import is_dtensor, spread_like
from rondel.torch._state import pieces
from rondel.torch._state.boxes import Box, box_of, own_part
from rondel.torch._state.pieces import Split
from rondel.torch._state.state_dicts import StateDict, numbered
from rondel.torch._state.update import Update


def own_box(update: Update, parameter: Tensor) -> Box | None:
    """Return the box whose state this rank keeps. Other ranks may keep the same one."""
    if is_dtensor(parameter):
        return box_of(parameter)
    rows = update.own_rows(parameter)
    return rows and Box.of_rows(parameter.shape, rows)


def plain(state: Any) -> Any:
    """Return a parameter's state without `DTensor`s, which an optimizer has if it is unwrapped."""
    if isinstance(state, dict) and any(map(is_dtensor, state.values())):
        return {key: own_part(value) for key, value in state.items()}
    return state


def plan(
    optimizer: Optimizer, update: Update, state_dict: StateDict, saved: Mapping[Tensor, Split]
) -> Callable[[], StateDict]:
    """Return the function that builds this rank's local state dict, out of copies.

    The groups, and the state that belongs to no parameter, are taken from `state_dict`.
    """
    update.refresh(optimizer)
    parameters, plans = numbered(optimizer, state_dict), {}
    for number, parameter in parameters.items():
        if parameter in saved and (box := own_box(update, parameter)):
            like = own_part(parameter) if is_dtensor(parameter) else box.cut(parameter.detach())
            try:
                plans[number] = pieces.plan_state(saved[parameter], box, like)
            except ValueError as error:
                raise ValueError(f"parameter {number} of the optimizer: {error}") from None

    def build() -> StateDict:
        states = {number: read() for number, read in plans.items() if read is not None}
        for number in () if update.is_sharded else states:
            if is_dtensor(parameters[number]):
                states[number] = _like(parameters[number], states[number])
        shared = {key: value for key, value in state_dict["state"].items() if key not in parameters}
        rest = copy.deepcopy(state_dict | {"state": shared})
        return rest | {"state": states | rest["state"]}

    return build


def _like(parameter: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Undo `plain`."""
    return state | {
        key: spread_like(parameter, value)
        for key, value in state.items()
        if torch.is_tensor(value) and value.shape == own_part(parameter).shape and key != "step"
    }
