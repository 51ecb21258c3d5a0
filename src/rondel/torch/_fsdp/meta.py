"""Gives memory to the tensors of a model on the meta device, and finds those that need values."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._fsdp.initializers import Place, tensor_at


def is_path(initialize: Any) -> bool:
    return isinstance(initialize, str | os.PathLike)


def places_to_fill(model: nn.Module, initialize: Any, *, stage: int) -> list[Place]:
    """Return where the model has meta tensors, if it is to get values for them.

    Below stage 3, a few such tensors may be meant to stay, as after offloading.
    """
    if not (initialize is None or is_path(initialize) or callable(initialize)):
        raise TypeError(f"initialize must be a function of a module, or a path, not {initialize!r}")
    is_wanted = all if initialize is None and stage < 3 else any
    places = [
        (module, name)
        for module in model.modules()
        for table in (_internals.own_parameters(module), _internals.own_buffers(module))
        for name, tensor in table.items()
        if tensor is not None and tensor.is_meta
    ]
    if callable(initialize) and not places:
        raise ValueError(
            "a function in initialize= is for a model on the meta device, but this one has its "
            "values. Call model.apply(function) yourself."
        )
    if initialize is None and not is_wanted(p.is_meta for p in model.parameters()):
        return []
    for path, module in model.named_modules() if places else ():
        for name in (n for n, v in vars(module).items() if isinstance(v, Tensor) and v.is_meta):
            raise ValueError(
                f"{path}{'.' * bool(path)}{name} is on the meta device, but is neither a parameter "
                'nor a buffer, so it would get no values. Register it, or give it device="cpu".'
            )
    return places


def unsaved(places: list[Place]) -> list[Place]:
    """Return the buffers that no file of weights has."""
    return [place for place in places if not _internals.is_saved(*place)]


def require_no_state(optimizer: Optimizer) -> None:
    states = () if isinstance(optimizer, torch.optim.Adagrad) else optimizer.state.values()
    if any(tensor.is_meta for tensor in _internals.tensors_in(list(states))):
        raise ValueError(
            f"this {type(optimizer).__name__} has made its state on the meta device, where it has "
            "no values. Call optimizer.state.clear() if its step can make the state anew."
        )


def device_for(model: nn.Module) -> torch.device:
    """Return the device of the model's other parameters, or else the GPU if there is one."""
    if real := next((p.device for p in model.parameters() if not p.is_meta), None):
        return real
    kinds = (p.device_mesh.device_type for p in model.parameters() if is_dtensor(p))  # type: ignore[attr-defined]
    kind = next(kinds, "cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)


def allocate(tensor: Tensor, device: torch.device) -> None:
    """Change a plain tensor in place, so that ties, and optimizers that hold it, stay right."""
    if tensor.is_meta:
        new = torch.empty_like(tensor, device=device)
        _internals.replace_contents(tensor, new if new.is_floating_point() else new.contiguous())


def allocate_rest(model: nn.Module, places: list[Place], optimizer: Optimizer) -> None:
    """Give memory to what has none yet. Adagrad, which makes its state at once, gets that anew."""
    device = device_for(model)
    for tensor in (tensor for tensor in map(tensor_at, places) if not is_dtensor(tensor)):
        allocate(tensor, device)
    if any(tensor_at(place).is_meta for place in places):
        _internals.allocate_meta(model, device)
    for parameter, state in optimizer.state.items():
        if isinstance(optimizer, torch.optim.Adagrad) and state["sum"].is_meta:
            first = optimizer.defaults["initial_accumulator_value"]
            first = complex(first, first) if parameter.is_complex() else first
            state["sum"] = torch.full_like(parameter, first)
            if state["step"].is_meta:
                state["step"] = torch.zeros_like(state["step"], device=device)
