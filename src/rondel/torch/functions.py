"""Gives every rank the same weights, buffers or optimizer state."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from rondel._collectives import grouped, handles
from rondel._collectives.objects import allgather_object, broadcast_object
from rondel._collectives.specs import Average, Max, Min
from rondel._runtime import world
from rondel._runtime.process_sets import (
    ProcessSet,
    global_process_set,
    group_rank,
    ranks_of,
    to_group_rank,
)
from rondel.torch._comm import dtensors
from rondel.torch._comm.broadcast import broadcast_tensors, without_repeats
from rondel.torch._comm.parts import has_own_memory
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._state import extra_state, local, placeholders, transfer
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
    matched by name. Those that were given to `mark_local` stay as they are.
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
    local.mark_aliases(tensor for _, tensor in named)
    replicated = set(map(id, local.replicated([tensor for _, tensor in named], process_set)))
    named = [(name, tensor) for name, tensor in named if id(tensor) in replicated]
    broadcast_named("parameters", named, root_rank, process_set)


def broadcast_named(
    title: str, named: list[tuple[str, torch.Tensor]], root_rank: int, process_set: ProcessSet
) -> None:
    """Broadcast tensors in place. The parts of a DTensor together are the root's tensor."""
    plain = [(name, tensor) for name, tensor in named if not dtensors.is_dtensor(tensor)]
    broadcast_tensors(title, plain, root_rank, process_set)
    if not (spread := [(n, t) for n, t in named if dtensors.is_dtensor(t) and not t.is_meta]):
        return
    # A root that has just loaded whole weights is the only one to have the other ranks' parts.
    loaded = [dtensors.loaded_into(tensor) for _, tensor in spread]
    are_whole = broadcast_object(list(map(bool, loaded)), root_rank, title, process_set)
    for (name, tensor), own, is_whole in zip(spread, loaded, are_whole, strict=True):
        if is_whole:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            whole = whole.copy_(own[0].detach()) if own else whole
            broadcast_tensors(title, [(name, whole)], root_rank, process_set)
            dtensors.assign(tensor, whole)
            own.clear()
        else:
            dtensors.equalize(tensor)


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
    update, parameters = state_owners(optimizer).update, parameters_of(optimizer)
    if world.follows_horovod() and not optimizer.state:
        placeholders.give(parameters)
    own = set(parameters).difference(local.replicated(parameters, process_set))
    kept = {p: optimizer.state.pop(p) for p in own if p in optimizer.state}
    try:
        update.broadcast(optimizer, root_rank, process_set, is_root=is_root)
    finally:
        optimizer.state.update(kept)
    if entry is not None:  # A rank's residuals stay its own.
        sent = extra_state.without_own(entry) if is_root else None
        shared = transfer.broadcast(sent, optimizer, root_rank, process_set)
        if not is_root:
            extra_state.load(optimizer, shared | {"own": entry["own"]})


def sync_buffers(model: torch.nn.Module, process_set: ProcessSet = global_process_set) -> None:
    """Average the model's float buffers over the ranks. Each step does so for batch norm's.

    Other buffers, such as counts and float8 values, become the first rank's.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a model, but got {type(model).__name__}")
    floats: dict[bool, list[torch.Tensor]] = {False: [], True: []}
    others = []
    replicated = set(map(id, local.replicated(list(model.buffers()), process_set)))
    for name, buffer in model.named_buffers():
        if id(buffer) not in replicated or buffer.is_meta:
            continue
        if buffer.is_floating_point() and buffer.element_size() > 1 and has_own_memory(buffer):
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
            with torch.inference_mode():
                buffer.copy_(torch.where(least[index] == most[index], least[index], mean[index]))
    broadcast_tensors("buffers", others, ranks_of(process_set)[0], process_set)
