"""This module stores what a user's own state or handler has saved, in whichever attributes.

A commit holds the attributes that `save()` has assigned, and plain data. A number or a string that
has never changed, such as the rank, is left to each process. A new process gets the stored
attributes back, and the object's own `restore()` does the rest.
"""

import copy
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from rondel._elastic.commits.snapshot import Snapshot

_SCALARS = bool, int, float, complex, str, bytes, type(None), np.generic
_MOST_DEPTH = 32


class Attributes:
    def __init__(self, skipped: Container[str]) -> None:
        self._skipped = skipped
        self._assigned: set[str] = set()
        self._first: dict[str, object] = {}

    def mark(self, owner: object) -> None:
        """Note the attributes' first values."""
        self._first = {
            name: v if isinstance(v, _SCALARS) else self for name, v in vars(owner).items()
        }

    def added(self, owner: object) -> list[str]:
        """Return the public attributes that have been added since `mark`, each only once."""
        names = [name for name in vars(owner) if name not in self._first and name[0] != "_"]
        self._first |= dict.fromkeys(names, self)
        return [name for name in names if name not in self._skipped]

    def watch(self, owner: object, save: Callable[[], object]) -> None:
        before = dict(vars(owner))
        save()
        self._assigned.update(
            name for name, value in vars(owner).items() if before.get(name, before) is not value
        )

    def export(self, owner: object) -> Snapshot | None:
        own = {name: value for name, value in vars(owner).items() if name not in self._skipped}
        assigned = {name: own.pop(name) for name in sorted(self._assigned) if name in own}
        plain = {
            name: value
            for name, value in own.items()
            if _is_plain(value, _MOST_DEPTH) and value is not self._first.get(name, self)
        }
        if not assigned and not plain:
            return None
        try:
            return Snapshot.of({"assigned": assigned, "plain": plain})
        except Exception as error:
            raise TypeError(
                f"what {type(owner).__name__}.save() keeps cannot be pickled: {error}"
            ) from error

    def restore(self, owner: object, snapshot: Snapshot) -> None:
        stored, own = snapshot.load(), vars(owner)
        self._assigned.update(stored["assigned"])
        self._first |= dict.fromkeys(stored["plain"], self)
        # An attribute that save() only changes in place may be the program's own object.
        own.update({name: _refilled(own.get(name), new) for name, new in stored["plain"].items()})
        own.update(stored["assigned"])


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__")


def _is_plain(value: Any, depth: int) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    return isinstance(value, _SCALARS) or _is_array(value)


def _refilled(old: Any, new: Any) -> Any:
    if _is_array(old) and _is_array(new) and (old.shape, old.dtype) == (new.shape, new.dtype):
        if hasattr(old, "detach"):
            old.detach().copy_(new.detach())
        elif getattr(old.flags, "writeable", True):
            old[...] = new
        return old
    if type(old) is not type(new):
        return new
    if isinstance(old, dict):
        before = copy.copy(old)
        old.clear()
        old.update({key: _refilled(before.get(key), value) for key, value in new.items()})
    elif isinstance(old, list):
        old[:] = [*map(_refilled, old, new), *new[len(old) :]]
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    elif type(old) is tuple and len(old) == len(new):
        return tuple(map(_refilled, old, new))
    else:
        return new
    return old
