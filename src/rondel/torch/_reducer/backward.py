"""A backward pass may reach several optimizers. At its end they all reduce together.

Passes on two threads run side by side if they reach different models. Otherwise they take turns.
"""

import functools
import math
import threading
import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from rondel._errors import RondelError
from rondel._runtime import world
from rondel.torch import _engine, _internals
from rondel.torch._reducer import hooks, second_order
from rondel.torch._reducer.hooks import Owner

_reducers: "weakref.WeakSet[Owner]" = weakref.WeakSet()
_turns: list["_Turn"] = []
"""The calls of `backward()` that are running now, on any thread."""
_turn_ended = threading.Condition()


class BackwardPass:
    """One run of autograd, with the reducers whose parameters it has reached so far."""

    _running: "list[BackwardPass]" = []  # noqa: RUF012

    def __init__(self) -> None:
        self._number = _engine.running_pass()
        self._reducers: list[weakref.ref[Owner]] = []
        self.is_running = _engine.EndOfBackward(
            partial(_end, self._reducers), on_abort=partial(_leave_fast_path, self._reducers)
        ).is_pending

    @classmethod
    def enter(cls, reducer: Owner) -> "BackwardPass":
        """Add the reducer to the running pass, and return the pass. Call this inside a hook."""
        cls._running[:] = [one for one in cls._running if one.is_running()]
        if (current := next((one for one in cls._running if one.is_this_threads()), None)) is None:
            cls._running.append(current := BackwardPass())
        current._reducers.append(weakref.ref(reducer))
        return current

    def is_this_threads(self) -> bool:
        """Test whether the hook that calls this method belongs to the pass."""
        return len(_turns) < 2 or self._number == _engine.running_pass()


@_internals.not_traced
def _leave_fast_path(references: list[weakref.ref[Owner]], _: object = None) -> None:
    """However a pass ends, the next gradient must take the slow path and begin another."""
    for reference in references:
        if (reducer := reference()) is not None:
            reducer.hook.take_fast_path(0)


def _end(references: list[weakref.ref[Owner]]) -> None:
    _leave_fast_path(references)
    reducers = [reducer for reference in references if (reducer := reference()) is not None]
    # On another rank, the pass may have reached a part of the model that it did not reach here.
    co_reducers = {
        s for r in reducers for s in r.co_reducers if s.no_sync_depth or not r.no_sync_depth
    }
    for other in co_reducers.difference(reducers):
        other.count_pass()
        reducers.append(other)
    # Ranks may reach optimizers in different orders, so all buckets leave before any is awaited.
    reducers.sort(key=hooks.order_of)
    for reducer in reducers:
        reducer.launch_after_pass()
    errors = []
    for reducer in reducers:
        try:
            reducer.end_pass()
        except RondelError as error:  # The other reducers must still give their gradients back.
            errors.append(error)
    if errors:
        raise errors[0]
    for reducer in reducers:
        reducer.after_pass()


class _Turn:
    def __init__(self, outputs: Sequence[Any]) -> None:
        self._outputs = outputs

    @cached_property
    def reducers(self) -> set[Owner]:
        """The reducers that the pass will reach. Only a second thread asks for them."""
        owners = {hooks.owner_of(id(leaf)) for leaf in _engine.leaves_behind(self._outputs)}
        return {other for owner in owners if owner for other in (owner, *owner.co_reducers)}

    @_internals.not_traced
    def begin(self) -> None:
        with _turn_ended:
            if _turns:
                self._wait()
            busy = {reducer for other in _turns for reducer in other.reducers}
            _turns.append(self)
            for reducer in _reducers:
                if reducer not in busy:
                    reducer.before_pass(self._outputs)

    @_internals.not_traced
    def end(self) -> None:
        with _turn_ended:
            _turns[:] = [turn for turn in _turns if turn is not self]
            _turn_ended.notify_all()

    def _wait(self) -> None:
        def is_free() -> bool:
            return all(self.reducers.isdisjoint(other.reducers) for other in _turns)

        limit = world.active.settings.stall_warning if world.active else math.inf
        if not _turn_ended.wait_for(is_free, min(limit, threading.TIMEOUT_MAX)):
            raise RuntimeError(
                f"backward() has waited {limit:g} s for another thread's pass through the same "
                "model. Such passes take turns, so one of them must not wait for the other."
            )


@_internals.only_inner_frames_traced
def _around(call: _engine.EngineCall) -> Any:
    if not call.accumulates:
        return second_order.differentiate(call.run, call.inputs)
    turn = _Turn(call.outputs)
    try:
        turn.begin()
        return call.run()
    finally:
        turn.end()


@_internals.not_traced
def _before_inner(outputs: Sequence[Any]) -> None:
    with _turn_ended:
        reducers = list(_reducers)
    for reducer in reducers:
        reducer.before_accumulation(outputs)


def follow(reducer: Owner) -> None:
    """Tell the reducer of each pass before it begins, for as long as the reducer lives."""
    _install()
    _reducers.add(reducer)


def unfollow(reducer: Owner) -> None:
    _reducers.discard(reducer)


@functools.cache
def _install() -> None:
    _engine.intercept(_around, _before_inner)
