"""A backward pass may reach several optimizers. At its end they all reduce together."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Protocol

from rondel._errors import RondelError
from rondel.torch import _internals
from rondel.torch._reducer.hooks import GradientHook
from rondel.torch._strategy.config import Config


class Participant(Protocol):
    """What a backward pass needs of a reducer."""

    config: Config
    hook: GradientHook
    no_sync_depth: int

    @property
    def co_reducers(self) -> Iterable["Participant"]: ...
    def count_pass(self) -> None: ...
    def launch_after_pass(self) -> None: ...
    def end_pass(self) -> None: ...


class BackwardPass:
    """One run of autograd, with the reducers whose parameters it has reached so far."""

    _current: "BackwardPass | None" = None

    def __init__(self) -> None:
        self._reducers: list[weakref.ref[Participant]] = []
        self.is_running = _internals.EndOfBackward(
            partial(_end, self._reducers), on_abort=partial(_leave_fast_path, self._reducers)
        ).is_pending

    @classmethod
    def enter(cls, reducer: Participant) -> "BackwardPass":
        """Add the reducer to the running pass, and return the pass. Call this inside a hook."""
        if cls._current is None or not cls._current.is_running():
            cls._current = BackwardPass()
        cls._current._reducers.append(weakref.ref(reducer))
        return cls._current


@_internals.not_traced
def _leave_fast_path(references: list[weakref.ref[Participant]], _: object = None) -> None:
    """However a pass ends, the next gradient must take the slow path and begin another."""
    for reference in references:
        if (reducer := reference()) is not None:
            reducer.hook.take_fast_path(0)


def _end(references: list[weakref.ref[Participant]]) -> None:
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
    reducers.sort(key=lambda r: (r.config.process_set.process_set_id or 0, r.config.number))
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
