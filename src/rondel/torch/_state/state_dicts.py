"""Reads and rearranges torch's optimizer state dicts."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rondel.torch._comm.tensors import parameters_of

StateDict = dict[str, Any]
MASTER = "rondel.master"
"""The key of a master weight in its parameter's state, while a state dict is folded."""
_MASTERS, _VERSION = "master_weights", 1


def numbered(optimizer: Optimizer, state_dict: StateDict) -> dict[Any, Tensor]:
    """Return the parameter that each of a state dict's numbers stands for."""
    numbers = [group["params"] for group in state_dict["param_groups"]]
    saved, own = list(map(len, numbers)), [len(g["params"]) for g in optimizer.param_groups]
    if saved != own:
        raise ValueError(
            f"the saved groups have {saved} parameters, but the optimizer's have {own}"
        )
    return dict(zip((n for some in numbers for n in some), parameters_of(optimizer), strict=True))


def require_kind(optimizer: Optimizer, saved: str) -> None:
    if saved not in (kind.__name__ for kind in type(optimizer).__mro__):
        raise ValueError(f"it is of {saved}, not of {type(optimizer).__name__}")


def with_masters(state_dict: StateDict, masters: dict[Any, Tensor]) -> StateDict:
    """Add the master weights under a key of the whole dict, which plain optimizers ignore."""
    return state_dict | ({_MASTERS: {"version": _VERSION, "values": masters}} if masters else {})


def folded(state_dict: StateDict) -> StateDict:
    """Move each master weight into its parameter's state, to be cut and joined like the rest."""
    rest, states = dict(state_dict), dict(state_dict["state"])
    masters = rest.pop(_MASTERS, {"version": _VERSION, "values": {}})
    if masters["version"] != _VERSION:
        raise ValueError(
            f"these master weights have format version {masters['version']}, but this Rondel reads "
            f"only {_VERSION}: upgrade it"
        )
    for number, master in masters["values"].items():
        states[number] = {**states.get(number, {}), MASTER: master}
    return rest | {"state": states}


def has_master(state: object) -> bool:
    return isinstance(state, dict) and MASTER in state


def unfolded(state_dict: StateDict) -> StateDict:
    """Undo `folded`, and drop the states that are empty."""
    states, masters = {}, {}
    for number, state in state_dict["state"].items():
        if has_master(state):
            masters[number] = (state := dict(state)).pop(MASTER)
        if not isinstance(state, dict) or state:
            states[number] = state
    return with_masters(state_dict | {"state": states}, masters)
