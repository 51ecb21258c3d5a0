"""Sends an optimizer's state: tensors from and into their own memory, and the rest pickled."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch

from rondel._collectives.objects import broadcast_object
from rondel._runtime.process_sets import ProcessSet
from rondel.torch._comm.broadcast import broadcast_tensors, is_plain
from rondel.torch._comm.tensors import parameters_of


def broadcast(
    state: dict[str, Any] | None,
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    ranks: ProcessSet,
) -> dict[str, Any]:
    """Only the root passes a `state`."""
    tensors: list[torch.Tensor] = []
    text = broadcast_object(state and outline(state, tensors), root_rank, "optimizer state", ranks)
    result = state or fill(text, tensors, optimizer)
    named = [(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)]
    broadcast_tensors("optimizer state", named, root_rank, ranks)
    return result


def load(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict`, into the containers that the program knows and with no rounding."""
    with same_containers(optimizer):
        optimizer.load_state_dict(state)
    parameters = parameters_of(optimizer)
    # Loading casts state to its parameter's dtype, which would round a float32 master copy.
    for index, values in state.get("state", {}).items():
        if isinstance(index, int) and isinstance(values, dict):
            loaded = optimizer.state[parameters[index]]
            for key, value in values.items():
                if torch.is_tensor(value) and torch.is_tensor(loaded.get(key)):
                    loaded[key] = value.to(loaded[key].device)


@contextlib.contextmanager
def same_containers(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """torch loads into new containers. A program that kept a group, to set its learning rate later,
    would then reach the optimizer on the root alone.
    """
    groups, by_parameter = optimizer.param_groups, optimizer.state
    kept = list(groups)
    yield
    containers: list[dict] = [*kept, by_parameter]
    loaded: list[dict] = [*map(dict, optimizer.param_groups), dict(optimizer.state)]
    for old, new in zip(kept, loaded, strict=False):
        new.update({key: _refilled(old.get(key), new[key]) for key in new if key != "params"})
    for old, new in zip(containers, loaded, strict=True):
        old.clear()
        old.update(new)
    optimizer.param_groups[:] = kept  # an inner optimizer may share the new list
    optimizer.param_groups, optimizer.state = groups, by_parameter


def _refilled(old: Any, new: Any) -> Any:
    """An option that is a tensor, as a learning rate may be, stays the one that the program has."""
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return tuple(map(_refilled, old, new))
    if torch.is_tensor(old) and torch.is_tensor(new) and old.shape == new.shape:
        old.detach().copy_(new)
        return old
    return new


def outline(state: object, tensors: list[torch.Tensor]) -> bytes:
    """Pickles `state` without its dense tensors, which are added to `tensors`."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if not isinstance(value, torch.Tensor) or not is_plain(value):
                return None
            tensors.append(value)
            # Fused optimizers need state in the memory format of its parameter.
            strides = torch.empty_like(value, device="meta").stride()
            return tuple(value.shape), strides, value.dtype, value.is_cpu

    file = io.BytesIO()
    Pickler(file).dump(state)
    return file.getvalue()


def fill(text: bytes, tensors: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> Any:
    """Unpickles an outline with new, empty tensors, which are added to `tensors`."""
    device = next((p.device for p in parameters_of(optimizer) if not p.is_cpu), "cpu")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> torch.Tensor:
            shape, strides, dtype, is_cpu = description
            place = "cpu" if is_cpu else device
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=place))
            return tensors[-1]

    return Unpickler(io.BytesIO(text)).load()
