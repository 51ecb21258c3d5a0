"""Finds what a unit's call leaves in attributes, as a mixture of experts does with its side loss.

FSDP gathers the weights when the backward pass reaches an output. It may reach these tensors first.
"""

import itertools
from collections.abc import Iterator

from torch import Tensor, nn

from rondel.torch import _internals

_STANDARD = frozenset(vars(nn.Module())) - {"_buffers"}
_MOST_ENTRIES = 16
"""Only the end of a list or a dict is searched, since it may be long."""


def watch(unit: nn.Module) -> None:
    state, modules, start = _internals.FsdpState(unit), list(unit.modules()), 0

    @_internals.never_compiled
    def before(*_: object) -> None:
        nonlocal start
        start = _internals.next_node_number()

    @_internals.never_compiled
    def after(*_: object) -> None:
        if _internals.next_node_number() > start:
            for tensor in _tensors_in_attributes(modules):
                if tensor.grad_fn is not None and _internals.number_of(tensor.grad_fn) >= start:
                    state.treat_as_output(tensor)

    unit.register_forward_pre_hook(before)
    unit.register_forward_hook(after)


def _tensors_in_attributes(modules: list[nn.Module]) -> Iterator[Tensor]:
    for attributes in map(vars, modules):
        for name in attributes.keys() - _STANDARD:
            if isinstance(value := attributes[name], list | tuple | dict):
                entries = reversed(value.values() if isinstance(value, dict) else value)
                last = itertools.islice(entries, _MOST_ENTRIES)
                yield from (entry for entry in last if isinstance(entry, Tensor))
            elif isinstance(value, Tensor):
                yield value
