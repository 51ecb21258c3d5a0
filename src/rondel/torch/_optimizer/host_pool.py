"""Turns the core's pool of large blocks on while some distributed optimizer trains on the CPU."""

import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from rondel import _core
from rondel._runtime import world

_ALLOCATOR = "libc10.so"
"""torch allocates the memory of its CPU tensors in this library."""
_numbers = itertools.count()
_claims: set[int] = set()


class Claim:
    """Keeps the pool on for these parameters, until it is closed or collected."""

    def __init__(self, parameters: Iterable[Tensor] = ()) -> None:
        number = next(_numbers)
        self.close = weakref.finalize(self, _give_up, number)
        if any(map(_is_for_cpu, parameters)) and world.known().settings.host_pool:
            _claims.add(number)
            if len(_claims) == 1:
                _core.start_host_pool(_ALLOCATOR)


def count_step() -> None:
    _core.count_step_in_host_pool()


def _is_for_cpu(parameter: Tensor) -> bool:
    return parameter.is_cpu or (parameter.is_meta and not torch.cuda.is_available())


def _give_up(number: int) -> None:
    if _claims == {number}:
        _core.stop_host_pool()
    _claims.discard(number)
