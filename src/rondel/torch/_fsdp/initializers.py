"""Runs the initializers of a model that was built on the meta device.

An initializer may write into any parameter below its module, and may read it too. So every rank
runs every initializer on whole tensors, with the first rank's random numbers, and keeps its parts.
The values are those of one process, on any number of ranks.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rondel import _collectives
from rondel._arrays.numpy_adapter import ADAPTER
from rondel._collectives.objects import broadcast_object
from rondel._collectives.specs import Max
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch import _internals
from rondel.torch._fsdp import blocks, constructors
from rondel.torch._fsdp.loans import Lender, fill, is_unwritten

Place = tuple[nn.Module, str]
"""A module, and the name of one of its own parameters or buffers."""


def tensor_at(place: Place) -> Tensor:
    return getattr(*place)


def count_writes(places: Sequence[Place]) -> list[int]:
    """Return how often each of these tensors has been changed in place."""
    with _internals.plain_tensors():
        return [0 if t.is_inference() else _internals.version(t) for t in map(tensor_at, places)]


def run(
    model: nn.Module,
    places: Sequence[Place],
    function: Callable[[nn.Module], object] | None,
    process_set: ProcessSet | None,
) -> list[int]:
    """Give values to the tensors in these places, and to no other. Without a set, work alone.

    Return how often the initializers have written each.
    """
    wanted = {id(tensor_at(place)) for place in places}
    modules = [m for m in blocks.inside_out(model) if not wanted.isdisjoint(map(id, _tensors(m)))]
    with torch.no_grad():
        for place in places:
            fill(_internals.local_of(tensor_at(place)))
    defaults = _default_initializers(model)
    with (
        _first_ranks_randomness(tensor_at(places[0]).device, process_set),
        _other_buffers_kept(model, wanted),
        Lender(model, wanted).installed(),
        torch.no_grad(),
    ):
        before = count_writes(places)
        for stage in (lambda m: defaults[m][:1], lambda m: defaults[m][1:], lambda _: [function]):
            for module in modules:
                for initializer in filter(None, stage(module)):
                    initializer(module)
        after = count_writes(places)
    _require_written(model, places, process_set)
    return [last - first for first, last in zip(before, after, strict=True)]


def require_nothing_lost(
    model: nn.Module, places: Sequence[Place], on_meta: Sequence[int], repeated: Sequence[int]
) -> None:
    """Raise if the program has done more to these tensors than the initializers have repeated."""
    paths = {module: name for name, module in model.named_modules()}
    # torch counts one write for a tensor that has only been made or copied.
    causes = [
        f"{paths[module]}{'.' * bool(paths[module])}{name} was changed"
        for (module, name), done, again in zip(places, on_meta, repeated, strict=True)
        if done > max(again, 1) and name in _internals.own_parameters(module)
    ]
    owners = {module for module, name in places if name in _internals.own_parameters(module)}
    causes += [
        f"the constructor of {type(module).__name__.removeprefix('FSDP')} writes into parameters"
        for module in paths
        if not owners.isdisjoint(module.modules()) and constructors.writes_parameters(module)
    ]
    if causes:
        raise ValueError(
            f"{causes[0]} on the meta device, where that has no effect, so the layers would get "
            "their default values. Build the model anew, and move that code into a "
            "reset_parameters(), or pass a function that repeats it as initialize=. To accept the "
            "defaults, pass initialize=lambda module: None."
        )


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _default_initializers(model: nn.Module) -> dict[nn.Module, list[Any]]:
    """Return each module's own initializer, and that of the Hugging Face model that it is in."""
    found: dict[nn.Module, list[Any]] = {}

    def visit(module: nn.Module, around: Any) -> None:
        kind = type(module)
        own = getattr(kind, "reset_parameters", None) or getattr(kind, "_reset_parameters", None)
        around = module._init_weights if hasattr(kind, "_init_weights") else around
        found.setdefault(module, [own, around])
        for child in module.children():
            visit(child, around)

    visit(model, None)
    return found


def _require_written(model: nn.Module, places: Sequence[Place], ranks: ProcessSet | None) -> None:
    parts = [_internals.local_of(tensor_at(place)).detach() for place in places]
    flags = np.array([part.is_meta or is_unwritten(part) for part in parts], np.uint8)
    if ranks is not None:
        flags = _collectives.allreduce(
            ADAPTER, flags, "initialized tensors", Max, process_set=ranks
        )
    paths = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    if names := [paths[module] + name for (module, name), bad in zip(places, flags) if bad]:  # noqa: B905
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise ValueError(
            f"nothing initializes {', '.join(names[:3])}{more}: what a constructor computes on the "
            "meta device is lost. Build the model anew, and give each such module a "
            "reset_parameters(), or pass a function as initialize=, or make the tensor with "
            'device="cpu".'
        )


@contextlib.contextmanager
def _first_ranks_randomness(device: torch.device, ranks: ProcessSet | None) -> Iterator[None]:
    """A rank that was seeded differently from the first gets its own numbers back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    own = first = [generator.get_state() for generator in generators]
    if ranks is not None:
        first = broadcast_object(own, ranks_of(ranks)[0], "seed of the initializers", ranks)
    for generator, state in zip(generators, first, strict=True):
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, state, used in zip(generators, own, first, strict=True):
            if not state.equal(used):
                generator.set_state(state)


@contextlib.contextmanager
def _other_buffers_kept(model: nn.Module, wanted: set[int]) -> Iterator[None]:
    tables = [_internals.own_buffers(module) for module in model.modules()]
    kept = [
        (t, n, b) for t in tables for n, b in t.items() if b is not None and id(b) not in wanted
    ]
    for table, name, buffer in kept:
        table[name] = buffer.clone()
    try:
        yield
    finally:
        for table, name, buffer in kept:
            table[name] = buffer
