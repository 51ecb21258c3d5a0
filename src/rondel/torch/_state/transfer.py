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
    """Return the root's state dict. The other ranks pass None."""
    tensors: list[torch.Tensor] = []
    skeleton = broadcast_object(
        state and dump_skeleton(state, tensors), root_rank, "optimizer state", ranks
    )
    result = state or load_skeleton(skeleton, tensors, optimizer)
    named = [(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)]
    broadcast_tensors("optimizer state", named, root_rank, ranks)
    return result


def restore_dtypes(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Undo the cast to the parameter's dtype in a load, which would round float32 state."""
    parameters = parameters_of(optimizer)
    for index, values in state.get("state", {}).items():
        if isinstance(index, int) and isinstance(values, dict):
            loaded = optimizer.state[parameters[index]]
            for key, value in values.items():
                if torch.is_tensor(value) and torch.is_tensor(loaded.get(key)):
                    loaded[key] = value.to(loaded[key].device)


@contextlib.contextmanager
def same_containers(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Keep the optimizer's groups and state dict the same objects across a load.

    torch loads into new ones, so a program that kept a group could no longer set its learning rate.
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
    optimizer.param_groups[:] = kept  # An inner optimizer may share the new list.
    optimizer.param_groups, optimizer.state = groups, by_parameter


def _refilled(old: Any, new: Any) -> Any:
    """Return the new option. A tensor, such as a learning rate, is copied into the old one."""
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return tuple(map(_refilled, old, new))
    if torch.is_tensor(old) and torch.is_tensor(new) and old.shape == new.shape:
        old.detach().copy_(new)
        return old
    return new


def dump_skeleton(state: object, tensors: list[torch.Tensor]) -> bytes:
    """Pickle `state` without its dense tensors, which are added to `tensors`."""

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


def load_skeleton(
    skeleton: bytes, tensors: list[torch.Tensor], optimizer: torch.optim.Optimizer
) -> Any:
    """Unpickle a skeleton with new, empty tensors, which are added to `tensors`."""
    device = next((p.device for p in parameters_of(optimizer) if not p.is_cpu), "cpu")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> torch.Tensor:
            shape, strides, dtype, is_cpu = description
            target = "cpu" if is_cpu else device
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=target))
            return tensors[-1]

    return Unpickler(io.BytesIO(skeleton)).load()
