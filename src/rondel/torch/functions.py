"""Gives every rank the same weights, buffers or optimizer state."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from rondel._collectives import grouped, handles
from rondel._collectives.objects import allgather_object, broadcast_object
from rondel._collectives.specs import Average, Max, Min
from rondel._runtime.process_sets import (
    ProcessSet,
    global_process_set,
    group_rank,
    ranks_of,
    to_group_rank,
)
from rondel.torch._comm.broadcast import broadcast_tensors, is_plain, without_repeats
from rondel.torch._state import extra_state, transfer
from rondel.torch._state.stateful import state_owners

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "sync_buffers",
]


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrite the tensors in place with those of the root.

    `params` is a `state_dict()`, or holds tensors or `(name, tensor)` pairs. Named tensors are
    matched by name.
    """
    if isinstance(params, torch.Tensor | str) or not isinstance(params, Iterable):
        raise ValueError(
            "params must be a state_dict(), or hold tensors or (name, tensor) pairs, but is a "
            f"{type(params).__name__}"
        )
    items = list(params.items() if isinstance(params, Mapping) else params)
    if all(isinstance(item, tuple) for item in items):
        items.sort(key=lambda item: str(item[0]))
    named = []
    for index, item in enumerate(items):
        name, tensor = item if isinstance(item, tuple) else (f"tensor {index}", item)
        if isinstance(tensor, torch.Tensor):
            named.append((str(name), tensor))
        elif tensor is not None:
            raise ValueError(
                f"{name} is a {type(tensor).__name__}, and only tensors can be overwritten in "
                "place. Leave it out, and send it with broadcast_object."
            )
    broadcast_tensors("parameters", named, root_rank, process_set)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Give every rank the root's optimizer state and options, such as the learning rate.

    Nothing changes on the root. `model` is not needed; Horovod's scripts may pass it.
    """
    is_root = to_group_rank(process_set, root_rank, "root_rank") == group_rank(process_set)
    entry = extra_state.save(optimizer)
    state_owners(optimizer).update.broadcast(optimizer, root_rank, process_set, is_root=is_root)
    if entry is not None:  # A rank's residuals stay its own.
        sent = extra_state.without_own(entry) if is_root else None
        shared = transfer.broadcast(sent, optimizer, root_rank, process_set)
        if not is_root:
            extra_state.load(optimizer, shared | {"own": entry["own"]})


def sync_buffers(model: torch.nn.Module, process_set: ProcessSet = global_process_set) -> None:
    """Average the model's float buffers, such as batch norm's running statistics, over the ranks.

    Other buffers, such as counts, become the first rank's.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a model, but got {type(model).__name__}")
    floats: dict[bool, list[torch.Tensor]] = {False: [], True: []}
    others = []
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and is_plain(buffer):
            floats[buffer.is_cuda].append(without_repeats(buffer.detach()))
        else:
            others.append((name, buffer))
    for buffers in floats.values():
        least, most, mean = (
            handles.synchronize(
                grouped.start_allreduce(buffers, name="buffers", op=op, process_set=process_set)
            )
            for op in (Min, Max, Average)
        )
        for index, buffer in enumerate(buffers):
            # The mean of equal values may round, and a constant must stay as it is.
            buffer.copy_(torch.where(least[index] == most[index], least[index], mean[index]))
    broadcast_tensors("buffers", others, ranks_of(process_set)[0], process_set)
