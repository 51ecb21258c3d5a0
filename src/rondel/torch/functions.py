"""Gives every rank the same weights, buffers or optimizer state."""

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cloudpickle
import torch

from rondel import Average, Max, Min, _core, grouped_allreduce
from rondel._objects import allgather_object, broadcast_object
from rondel._process_sets import (
    ProcessSet,
    global_process_set,
    group_of,
    own_place,
    place_in,
    ranks_of,
)
from rondel.torch import _cuda
from rondel.torch._tensors import LIBRARY, describe, parameters_of

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "sync_buffers",
]

Named = tuple[str, torch.Tensor]


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites tensors with the root's.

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
    _broadcast_tensors("parameters", named, root_rank, process_set)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's optimizer state and options, such as the learning rate.

    Nothing changes on the root. `model` is not needed; Horovod's scripts may pass it.
    """
    is_root = place_in(process_set, root_rank, "root_rank") == own_place(process_set)
    parameters = parameters_of(optimizer)
    # The tensors go straight from and into their own memory, and only the rest is pickled.
    tensors: list[torch.Tensor] = []
    outline = _outline(optimizer.state_dict(), tensors) if is_root else None
    outline = broadcast_object(outline, root_rank, "optimizer state", process_set)
    if not is_root:
        device = next((p for p in parameters if not p.is_cpu), parameters[0]).device
        state = _from_outline(outline, tensors, device)
    named = [(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)]
    _broadcast_tensors("optimizer state", named, root_rank, process_set)
    if is_root:
        return

    _load_in_place(optimizer, state)
    # Loading casts state to its parameter's dtype, which would round a float32 master copy.
    for index, values in state.get("state", {}).items():
        if isinstance(index, int) and isinstance(values, dict):
            loaded = optimizer.state[parameters[index]]
            for key, value in values.items():
                if torch.is_tensor(value) and torch.is_tensor(loaded.get(key)):
                    loaded[key] = value.to(loaded[key].device)


def sync_buffers(model: torch.nn.Module, process_set: ProcessSet = global_process_set) -> None:
    """Averages the model's float buffers, such as batch norm's running statistics, over the ranks.

    Other buffers, such as counts, become the first rank's.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a model, but got {type(model).__name__}")
    floats: dict[bool, list[torch.Tensor]] = {False: [], True: []}
    others = []
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and _is_plain(buffer):
            floats[buffer.is_cuda].append(_without_repeats(buffer.detach()))
        else:
            others.append((name, buffer))
    for buffers in floats.values():
        least, most, mean = (
            grouped_allreduce(buffers, name="buffers", op=op, process_set=process_set)
            for op in (Min, Max, Average)
        )
        for index, buffer in enumerate(buffers):
            # The mean of equal values may round, and a constant must stay as it is.
            buffer.copy_(torch.where(least[index] == most[index], least[index], mean[index]))
    _broadcast_tensors("buffers", others, ranks_of(process_set)[0], process_set)


def _load_in_place(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """torch loads into new containers. A program that kept a group, to set its learning rate later,
    would then reach the optimizer on the root alone.
    """
    groups, by_parameter = optimizer.param_groups, optimizer.state
    kept = list(groups)
    optimizer.load_state_dict(state)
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


def _outline(state: object, tensors: list[torch.Tensor]) -> bytes:
    """Pickles `state` without its dense tensors, which are added to `tensors`."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if not isinstance(value, torch.Tensor) or not _is_plain(value):
                return None
            tensors.append(value)
            # Fused optimizers need state in the memory format of its parameter.
            strides = torch.empty_like(value, device="meta").stride()
            return tuple(value.shape), strides, value.dtype, value.is_cpu

    file = io.BytesIO()
    Pickler(file).dump(state)
    return file.getvalue()


def _from_outline(outline: bytes, tensors: list[torch.Tensor], device: torch.device) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> torch.Tensor:
            shape, strides, dtype, is_cpu = description
            place = "cpu" if is_cpu else device
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=place))
            return tensors[-1]

    return Unpickler(io.BytesIO(outline)).load()


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def _broadcast_tensors(
    name: str,
    named: Sequence[Named],
    root_rank: int,
    process_set: ProcessSet,
    despite_join: bool = False,
) -> None:
    """One operation for all on the host, whose signature lists every tensor so that errors can
    name one, and another for all on the GPU.
    """
    group = group_of(process_set)
    root = place_in(process_set, root_rank, "root_rank")
    plain = [_without_repeats(tensor.detach()) for _, tensor in named if _is_plain(tensor)]
    others = [tensor for _, tensor in named if not _is_plain(tensor)]
    dense = [LIBRARY.dense(tensor, True) for tensor in plain]
    _cuda.require_one_gpu(named)
    entries = [
        describe(label, tensor.dtype, tensor.shape) + (" on a GPU" if tensor.is_cuda else "")
        for label, tensor in named
    ]
    recipe = _core.Recipe(_core.Kind.BROADCAST, root=root, despite_join=despite_join)

    def spread(tensors: list[torch.Tensor], stream: _core.Stream | None) -> None:
        manifest = _core.Manifest(entries, [tensor.nbytes for tensor in tensors])
        addresses = list(map(LIBRARY.address, tensors))
        group.start_many(recipe, name, manifest, addresses, tensors, stream=stream).wait(stream)

    spread([tensor for tensor in dense if not tensor.is_cuda], None)
    if on_gpu := [tensor for tensor in dense if tensor.is_cuda]:
        spread(on_gpu, _cuda.stream_for(on_gpu))
    received = broadcast_object(others, root_rank, name, process_set) if others else []
    if root == own_place(process_set):
        return
    with torch.no_grad():
        for tensor, value in zip([*plain, *others], [*dense, *received], strict=True):
            if value is not tensor:
                tensor.copy_(value)


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A buffer made by `expand` holds each value once."""
    for axis, (length, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if stride == 0 and length > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor
