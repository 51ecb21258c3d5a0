"""When the ranks' replicas are compared, how their checksums travel, and what a difference means.

A front end takes a checksum of each weight, and the ranks reduce those by their maximum.
"""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from rondel._runtime import world

PERIOD = 100
"""The replicas are compared at steps 1, 2, 4 and so on, and then once in this many steps."""
BITS = 0xFFFFFFFF


def is_due(count: int, period: int = PERIOD) -> bool:
    """Test whether the replicas are compared after so many steps."""
    return count % period == 0 or (count < period and count & (count + 1) == 0)


def with_complements(sums: Any, stack: Callable[[list[Any]], Any]) -> Any:
    """Prepare checksums for an allreduce by their maximum, after which `differ` reads them.

    The two results are complements only if all ranks had the same checksum. The zeros of a rank
    that has joined change neither.
    """
    sums = (sums ^ sums >> 32) & BITS
    return stack([sums, sums ^ BITS])


def differ(reduced: Any) -> list[int]:
    return np.flatnonzero((reduced[0] & reduced[1]).tolist()).tolist()


class Tolerance:
    """Horovod leaves it to a script when to broadcast, and its own examples step before they do.

    So under its conventions, replicas that have never been equal get one warning, and no error.
    A `part` stands for weights that are compared together.
    """

    def __init__(self) -> None:
        self._began_apart: dict[Hashable, bool] = {}

    @property
    def is_apart(self) -> bool:
        return any(self._began_apart.values())

    def note_equal(self, part: Hashable = None) -> None:
        self._began_apart[part] = False

    def excuses(self, text: str, part: Hashable = None) -> bool:
        if not (world.follows_horovod() and self._began_apart.get(part, True)):
            return False
        if not self.is_apart:
            warnings.warn(f"Rondel: {text}", RuntimeWarning, stacklevel=1)
        self._began_apart[part] = True
        return True
