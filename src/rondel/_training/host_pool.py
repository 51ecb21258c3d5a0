"""Turns the core's pool of large blocks on while some distributed optimizer trains on the CPU."""

import itertools
import weakref
from typing import NamedTuple

from rondel import _core
from rondel._runtime import world


class Allocator(NamedTuple):
    """The library in which a framework allocates its CPU arrays: see csrc/memory/host_pool.hpp."""

    library: str
    drops_pages: bool


TORCH = Allocator("libc10.so", drops_pages=True)
JAX = Allocator("libjax_common.so", drops_pages=False)

_numbers = itertools.count()
_claims: dict[int, Allocator] = {}


class Claim:
    """Keeps the pool on for the allocator, if there is one, until it is closed or collected."""

    def __init__(self, allocator: Allocator | None = None) -> None:
        number = next(_numbers)
        self.close = weakref.finalize(self, _give_up, number)
        if allocator is not None and world.known().settings.host_pool:
            is_first = allocator not in list(_claims.values())
            _claims[number] = allocator
            if is_first:
                _core.start_host_pool(*allocator)


def count_step() -> None:
    _core.count_step_in_host_pool()


def _give_up(number: int) -> None:
    if _claims.pop(number, None) and not _claims:
        _core.stop_host_pool()
