"""Asynchronous calls in flight, by the integers that stand for them, and the names they hold."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rondel import _core, _world
from rondel._errors import RondelError

Finish = Callable[[_core.Handle], Any]
"""Turns a finished operation into what the caller gets."""

_Key = tuple[_core.Group, _core.Kind, str]
Claim = tuple[_Key, object]


@dataclass(slots=True)
class _Call:
    operation: _core.Handle
    finish: Finish | None
    claim: Claim | None
    result: Any = None

    def complete(self) -> None:
        try:
            self.operation.wait()
        finally:
            if self.operation.done:  # not after Ctrl-C
                release(self.claim)
        if self.finish is not None:
            self.result, self.finish = self.finish(self.operation), None


_numbers = itertools.count(1)
_calls: dict[int, _Call] = {}
_names: dict[_Key, object] = {}


def claim(group: _core.Group, kind: _core.Kind, name: str) -> Claim:
    """Takes a name. Two calls with one name could pair up differently on each rank."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string or None, not {name!r}")
    key, ticket = (group, kind, name), object()
    if _names.setdefault(key, ticket) is not ticket:
        raise ValueError(
            f'{kind.name.lower()} "{name}" is still in flight, so its name is taken. Synchronize '
            "its handle first, or give this call another name."
        )
    return key, ticket


def release(claim: Claim | None) -> None:
    if claim is not None and _names.get(claim[0]) is claim[1]:
        _names.pop(claim[0], None)


def claims(group: _core.Group) -> list[Claim]:
    return [(key, ticket) for key, ticket in list(_names.items()) if key[0] is group]


def forget_names() -> None:
    _names.clear()


def register(operation: _core.Handle, finish: Finish, claim: Claim | None) -> int:
    handle = next(_numbers)
    _calls[handle] = _Call(operation, finish, claim)
    return handle


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return, or raise, at once."""
    call = _calls.get(handle)
    if call is None:
        raise ValueError(f"handle {handle!r} was never issued, or has been synchronized already")
    if not call.operation.done:
        return False
    with contextlib.suppress(RondelError):  # synchronize raises it
        call.complete()
    return True


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous call, and returns its result. After that it returns `None`."""
    if not isinstance(handle, int):
        raise TypeError(f"expected the handle that an _async call returned, but got {handle!r}")
    call = _calls.get(handle)
    if call is None:
        return None
    _world.refuse_in_fork()
    try:
        call.complete()
    finally:
        if call.operation.done:
            _calls.pop(handle, None)
    return call.result
