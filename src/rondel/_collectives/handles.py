"""Asynchronous calls in flight, by the integers that stand for them, and the names they hold."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from rondel import _core
from rondel._errors import RondelError
from rondel._runtime import world

Finish = Callable[[_core.Handle], Any]
"""A `Finish` turns a finished operation into the caller's result."""

CurrentStream = Callable[[], _core.Stream | None]

_Key = tuple[_core.Group, _core.Kind, str]
Claim = tuple[_Key, object]


@dataclass(slots=True)
class _Call:
    operation: _core.Handle
    finish: Finish | None
    claim: Claim | None
    stream: CurrentStream | None
    result: Any = None

    def complete(self) -> None:
        try:
            self.operation.wait(self.stream() if self.stream else None)
        finally:
            if self.operation.done:  # After Ctrl-C the operation is still in flight.
                release(self.claim)
        if self.finish is not None:
            self.result, self.finish = self.finish(self.operation), None
            self.operation.extend()


@dataclass(slots=True)
class _Several:
    """Calls that share one handle."""

    calls: list[_Call]
    finish: Callable[[list[Any]], Any] | None
    result: Any = None

    def complete(self) -> None:
        errors = []
        for call in self.calls:
            try:
                call.complete()
            except RondelError as error:  # The other calls must still release their names.
                errors.append(error)
        if errors:
            raise errors[0]
        if self.finish is not None:
            self.result, self.finish = self.finish([call.result for call in self.calls]), None
            for call in self.calls:
                call.operation.extend()


numbers = itertools.count(1)
_calls: dict[int, _Call | _Several] = {}
names: dict[_Key, object] = {}
results: dict[int, Any] = {}
"""The results of calls that finished as they began. A named one is a pair, with its key."""


def _parts(call: _Call | _Several) -> list[_Call]:
    return call.calls if isinstance(call, _Several) else [call]


def claim(group: _core.Group, kind: _core.Kind, name: str) -> Claim:
    """Reserve a name, since two calls with one name could pair up differently on each rank."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string or None, not {name!r}")
    key, ticket = (group, kind, name), object()
    if names.setdefault(key, ticket) is not ticket:
        raise ValueError(
            f'{kind.name.lower()} "{name}" is still in flight, so its name is taken. Synchronize '
            "its handle first, or give this call another name."
        )
    return key, ticket


def release(claim: Claim | None) -> None:
    if claim is not None and names.get(claim[0]) is claim[1]:
        names.pop(claim[0], None)


def claims(group: _core.Group) -> list[Claim]:
    return [(key, ticket) for key, ticket in list(names.items()) if key[0] is group]


def order_after_finished() -> None:
    """Make the current stream wait for the calls on a GPU that are done, but not synchronized."""
    for call in list(_calls.values()):
        is_on_gpu = call.finish and any(one.stream for one in _parts(call))
        if is_on_gpu and all(one.operation.done for one in _parts(call)):
            with contextlib.suppress(RondelError):  # `synchronize` raises the error.
                call.complete()


def unseen_failure() -> RondelError | None:
    """Return the error of a call that the program has never synchronized, as when it only polls."""
    for call in list(_calls.values()):
        for one in _parts(call):
            try:
                if one.operation.done and one.finish is not None:
                    one.operation.wait(one.stream() if one.stream else None)
            except RondelError as error:
                return error
    return None


def forget_names() -> None:
    names.clear()


def register(
    operation: _core.Handle, finish: Finish, claim: Claim | None, stream: CurrentStream | None
) -> int:
    handle = next(numbers)
    _calls[handle] = _Call(operation, finish, claim, stream)
    return handle


def adopt(operation: _core.Handle, result: Any, key: _Key | None) -> int:
    """Register a call that a shortcut has started. It has used the key as the name's ticket."""
    return register(operation, lambda _: result, key and (key, key), None)


def combine(handles: list[int], finish: Callable[[list[Any]], Any]) -> int:
    """Replace several handles that `register` gave by one. `finish` gets their results."""
    handle = next(numbers)
    _calls[handle] = _Several([cast(_Call, _calls.pop(part)) for part in handles], finish)
    return handle


def complete(handle: int) -> None:
    """Wait as `synchronize` does, but keep the handle, so that `poll` can still ask the GPU."""
    _calls[handle].complete()


def take(handle: int) -> tuple[list[_core.Handle], Callable[[], Any]]:
    """Give up an unnamed call's handle for its operations, and a function like `synchronize`.

    That function may be called again, as on another stream. Dropping it abandons the call.
    """
    call = _calls.pop(handle)

    def result() -> Any:
        call.complete()
        return call.result

    return [one.operation for one in _parts(call)], result


def operations_of(handle: int) -> list[_core.Handle]:
    return [call.operation for call in _parts(_calls[handle])]


def then(handle: int, convert: Callable[[Any], Any]) -> None:
    """Make the result of a call that has just been started pass through `convert`."""
    call: Any = _calls[handle]
    finish = call.finish
    call.finish = lambda outcome: convert(finish(outcome))


def abandon(handle: int) -> None:
    """Forget a call that nobody will wait for. The engine keeps its memory while it runs."""
    call = _calls.pop(handle, None)
    for one in _parts(call) if call else []:
        release(one.claim)


def poll(handle: int) -> bool:
    """Return whether a call is over, on its GPU too, so that `synchronize` would not wait."""
    call = _calls.get(handle)
    if call is None and handle in results:
        return True
    if call is None:
        raise ValueError(f"handle {handle!r} was never issued, or has been synchronized already")
    if not all(one.operation.over for one in _parts(call)):
        return False
    with contextlib.suppress(RondelError):  # `synchronize` raises the error.
        call.complete()
    return all(one.operation.over for one in _parts(call))


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call, and return its result. A used handle gives `None`."""
    if not isinstance(handle, int):
        raise TypeError(f"expected the handle that an _async call returned, but got {handle!r}")
    call = _calls.get(handle)
    if call is None:
        if type(result := results.pop(handle, None)) is tuple:
            result, key = result
            release((key, key))
        return result
    world.refuse_in_fork()
    try:
        call.complete()
    except BaseException:
        if all(one.operation.done for one in _parts(call)):
            _calls.pop(handle, None)
        raise
    _calls.pop(handle, None)
    return call.result
