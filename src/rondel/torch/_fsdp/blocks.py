"""Picks the units: the modules whose weights are gathered together, for the length of their call.

The model itself is the outermost unit, and has every parameter that no other has.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

Choice = Callable[[nn.Module], bool]
_LISTS = nn.ModuleList, nn.Sequential
_LARGEST_SHARE = 1 / 4
"""Rondel looks for further blocks inside one that has more than this share of the model."""
_SMALL_SIZE, _SMALL_SHARE = 1 << 18, 1 / 32
"""A block is not worth its collectives if it has fewer elements, and less of the model, than this.

The share lets a small trial model have the units that the real one will have.
"""
_MOST_MERGED = 1 << 22
"""Small blocks stay in the unit around them, up to this many elements in all."""


def choice_of(model: nn.Module, given: Any) -> Choice | None:
    """Turn the `shard_units` option into a test."""
    if given is None or (callable(given) and not isinstance(given, type | nn.Module)):
        return given
    is_list = isinstance(given, Iterable) and not isinstance(given, str | nn.Sequential)
    items, modules = list(given) if is_list else [given], list(model.modules())
    for item in items:
        if isinstance(item, type) and issubclass(item, nn.Module):
            if not any(isinstance(module, item) for module in modules):
                raise ValueError(f"shard_units has {item.__name__}, but the model has none")
        elif not isinstance(item, nn.Module):
            raise TypeError(
                "shard_units must be classes of modules, modules, or a function that tests a "
                f"module, but has {item!r}"
            )
        elif not any(module is item for module in modules):
            raise ValueError(f"shard_units has a {type(item).__name__} that is not in the model")
    kinds = tuple(item for item in items if isinstance(item, type))
    return lambda module: isinstance(module, kinds) or any(module is item for item in items)


def plan(model: nn.Module, choice: Choice | None) -> dict[nn.Module, list[Tensor]]:
    """Return each unit with its parameters. A unit comes after those inside it."""
    if choice is None:
        chosen = _without_small(model, _repeated_blocks(model))
    else:
        chosen = {module for module in model.modules() if choice(module)}
    for module in (module for module in [model, *chosen] if not _can_be_called(module)):
        raise ValueError(
            f"with shard=3, a {type(module).__name__} cannot be the model or one of shard_units, "
            "since it has no forward(). Pass the modules that are in it."
        )
    units = _assign(model, chosen)
    # A module that is little more than a tied weight, as a head is, would gather next to nothing.
    chosen = {m for m in chosen if 2 * _size(units[m]) > _size(m.parameters()) or _has(m, chosen)}
    units = _assign(model, chosen)
    return {m: units[m] for m in inside_out(model) if m is model or (m in chosen and units[m])}


def inside_out(model: nn.Module) -> list[nn.Module]:
    """Return each module once, in the order of `model.apply`."""
    found: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> None:
        for child in (child for child in module.children() if child not in found):
            visit(child)
        found[module] = None

    visit(model)
    return list(found)


def _repeated_blocks(model: nn.Module) -> Iterator[nn.Module]:
    """A block is an entry of a list, or has a sibling of its class, and that class recurs."""
    candidates: set[nn.Module] = set()
    for parent in model.modules():
        children = [c for c in parent.children() if _can_be_called(c) and _size(c.parameters())]
        siblings = Counter(type(child) for child in children if any(True for _ in child.children()))
        candidates.update(
            c for c in children if isinstance(parent, _LISTS) or siblings[type(c)] > 1
        )
    counts, largest = Counter(map(type, candidates)), _size(model.parameters()) * _LARGEST_SHARE

    def below(parent: nn.Module, *, is_inside: bool) -> Iterator[nn.Module]:
        for child in parent.children():
            is_block = child in candidates and counts[type(child)] > 1
            # A block may well read the weights of its own layers, without calling them.
            is_block &= not is_inside or any(True for _ in child.children())
            if is_block:
                yield child
            if not is_block or _size(child.parameters()) > largest:
                yield from below(child, is_inside=is_inside or is_block)

    return below(model, is_inside=False)


def _without_small(model: nn.Module, found: Iterable[nn.Module]) -> set[nn.Module]:
    sizes = {block: _size(block.parameters()) for block in found}
    limit, room = min(_SMALL_SIZE, _size(model.parameters()) * _SMALL_SHARE), _MOST_MERGED
    for block, size in sorted(sizes.items(), key=lambda pair: pair[1]):
        if size < limit and size <= room:
            room -= sizes.pop(block)
    return set(sizes)


def _assign(model: nn.Module, chosen: set[nn.Module]) -> dict[nn.Module, list[Tensor]]:
    """Give each parameter to the innermost unit that holds every use of it."""
    chains: dict[Tensor, list[nn.Module]] = {}

    def visit(module: nn.Module, chain: list[nn.Module]) -> None:
        chain = [*chain, module] if module in chosen else chain
        for parameter in module.parameters(recurse=False):
            chains[parameter] = [unit for unit in chains.get(parameter, chain) if unit in chain]
        for child in module.children():
            visit(child, chain)

    visit(model, [model])
    units = defaultdict(list)
    for parameter, chain in chains.items():
        units[chain[-1]].append(parameter)
    return units


def _has(module: nn.Module, chosen: set[nn.Module]) -> bool:
    return any(inner in chosen for inner in module.modules() if inner is not module)


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _size(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
